name: vgg11
_target_: gradbound.models.vgg
layers: 11
width: 64
