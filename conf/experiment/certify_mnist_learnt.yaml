# @package _global_
# MNIST, with a prior learnt on 60% of the training set.
defaults:
  - certify
  - override /dataset: mnist
  - override /model: convnet
  - _self_

model: {channels: [16, 32, 48], kernel_size: 3, padded: true, repeats: 2, batchnorm: true}
posterior:
  prior: learnt
  prior_share: 0.6
  prior_epochs: 12
  prior_scale: 0.05
  augment: [shift]
  epochs: 1
  draws: 72000
