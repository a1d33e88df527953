# @package _global_
# Binary MNIST with one hidden layer of 600, as in Dziugaite and Roy (2017).
defaults:
  - certify
  - override /dataset: mnist_binary
  - override /model: mlp
  - _self_

model: {depth: 2, width: 600}
posterior: {epochs: 30, learning_rate: 0.02, warmup: 0.05, choices: 16}
