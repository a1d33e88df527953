# A ResNet with BatchNorm that a CPU trains in a minute.
name: narrow_resnet
_target_: gradbound.models.resnet18
width: 16
blocks: 1 # in each of the four stages: 1 gives ten layers, and 2 eighteen
stride: 2 # of the first convolution
dropout: 0.0 # before the last layer
