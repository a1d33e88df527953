name: vgg13
_target_: gradbound.models.vgg
layers: 13
width: 64
