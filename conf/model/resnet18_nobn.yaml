name: resnet18_nobn
_target_: gradbound.models.resnet18
width: 64
skip: true
batchnorm: false
dropout: 0.0
