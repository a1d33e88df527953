name: resnet18_noskip_nobn
_target_: gradbound.models.resnet18
width: 64
skip: false
batchnorm: false
dropout: 0.0
