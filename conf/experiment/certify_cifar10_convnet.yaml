# @package _global_
# CIFAR-10, a small convolutional net, with a prior that sees no data.
defaults:
  - certify
  - override /dataset: cifar10
  - override /model: convnet
  - _self_

dataset: {standardise: true}
model: {channels: [12, 16]}
posterior: {centre: zero, epochs: 40, sharpness: 4, batch_size: 125, learning_rate: 0.05, warmup: 0.2, choices: 8192}
