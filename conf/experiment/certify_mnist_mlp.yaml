# @package _global_
# MNIST, 784-600-600-600-10, with a prior that sees no data.
defaults:
  - certify
  - override /dataset: mnist
  - override /model: mlp
  - _self_

model: {depth: 4, width: 600}
posterior: {epochs: 20, learning_rate: 0.02, warmup: 0.05, choices: 16}
