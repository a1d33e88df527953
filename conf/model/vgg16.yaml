name: vgg16
_target_: gradbound.models.vgg
layers: 16
width: 64
