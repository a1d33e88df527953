name: vgg19
_target_: gradbound.models.vgg
layers: 19
width: 64
