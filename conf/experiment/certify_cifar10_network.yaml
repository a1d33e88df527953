# @package _global_
# CIFAR-10, one network, with a prior learnt on 80% of the training set (docs/records.md).
defaults:
  - certify_cifar10_learnt
  - _self_

posterior:
  prior_epochs: 24
  prior_scale: 0.01
  tune_scale: none
  draws: null
  deterministic: true
  candidates: 1
  choices: 64
