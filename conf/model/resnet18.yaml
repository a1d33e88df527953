name: resnet18
_target_: gradbound.models.resnet18
width: 64
skip: true
batchnorm: true
dropout: 0.0 # before the last layer
