name: cnn
_target_: gradbound.models.cnn
depth: 3 # convolutions, 1 to 5
parameters: 100000 # the budget from which the channel count is solved
width: null
hidden: 128
