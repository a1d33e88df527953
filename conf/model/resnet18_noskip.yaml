name: resnet18_noskip
_target_: gradbound.models.resnet18
width: 64
skip: false
batchnorm: true
dropout: 0.0
