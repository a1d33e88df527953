# @package _global_
# CIFAR-10, with a prior learnt on 80% of the training set.
defaults:
  - certify
  - override /dataset: cifar10
  - override /model: convnet
  - _self_

model: {channels: [32, 64, 128], kernel_size: 3, padded: true, repeats: 2, batchnorm: true}
posterior:
  prior: learnt
  prior_share: 0.8
  prior_epochs: 10
  prior_scale: 0.03
  augment: [shift, flip]
  epochs: 1
  draws: 20000
