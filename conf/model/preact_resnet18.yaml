name: preact_resnet18
_target_: gradbound.models.preact_resnet18
width: 64
