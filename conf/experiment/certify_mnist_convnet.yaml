# @package _global_
# MNIST, a small convolutional net, with a prior that sees no data.
defaults:
  - certify
  - override /dataset: mnist
  - override /model: convnet
  - _self_

posterior: {centre: zero, epochs: 100, batch_size: 125, learning_rate: 0.05, warmup: 0.05, choices: 8192}
