# @package _global_
# CIFAR-10 on CLIP's features: train a head on 84% of the training set, and count errors on the rest.
# The set of choices is the four sets of prompts of certify_cifar10_zero_shot, with seed 0. Every
# other setting was tried on the training share alone.
defaults:
  - certify
  - override /dataset: cifar10
  - override /model: zero_shot_cifar10
  - _self_

model: {width: 512}
posterior: {method: hold_out, prior: independent, prior_learning_rate: 0.002, choices: 4}
