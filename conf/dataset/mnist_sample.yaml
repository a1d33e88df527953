name: mnist_sample
source: mnist_sample
standardise: false
