name: efficientnet_b0
_target_: gradbound.models.efficientnet_b0
width: 32
