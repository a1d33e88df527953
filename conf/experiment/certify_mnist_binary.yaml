# @package _global_
# Binary MNIST with one hidden layer of 600, as in Dziugaite and Roy (2017).
defaults:
  - certify
  - override /dataset: mnist_binary
  - override /model: mlp
  - _self_

dataset: {standardise: true}
model: {depth: 2, width: 600}
posterior: {epochs: 95, learning_rate: 0.06, warmup: 0.02, sharpness: 5, draws: 1100000, choices: 16}
