name: convnet
_target_: gradbound.models.convnet
channels: [8, 12]
kernel_size: 5
padded: false
repeats: 1
batchnorm: false
hidden: []
pooled: false # true: only each channel's largest value reaches the dense layers
mirror: false # true: a prediction averages over the image and its mirror image
