# Equally likely classes N(mean_y, std² I), made from `data_seed`.
name: gaussian_mixture
source: gaussian_mixture
standardise: false
classes: 10
shape: [3, 16, 16]
spread: 0.1 # the std of the class means around 0.5
std: 0.25
train_size: 1000
test_size: 1000
data_seed: 0
