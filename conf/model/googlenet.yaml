name: googlenet
_target_: gradbound.models.googlenet
width: 192
