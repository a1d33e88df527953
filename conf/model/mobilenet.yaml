name: mobilenet
_target_: gradbound.models.mobilenet
width: 32
