name: densenet121
_target_: gradbound.models.densenet121
width: 64
