name: convnet
_target_: gradbound.models.convnet
channels: [8, 12]
kernel_size: 5
padded: false
repeats: 1
batchnorm: false
hidden: []
