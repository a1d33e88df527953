# @package _global_
# One network, from a prior that is centred on CLIP's zero-shot classifier (docs/records.md).
#
# The set of choices has 2^33 members, each with seed 0 and the backbone of model=zero_shot:
#   prompts        "a photo of a {}." or model.templates; with or without kinds of each class     4
#   features       before or after CLIP's projection; normalised again or not                     4
#   their centre   none, the prompts' mean, or that of 1/f noise, dead leaves or both (512 or
#                  2,048 images of each)                                                          8
#   their basis    CLIP's, or principal axes of those images, of the prompts or of the sample     4
#   whitening      by those images, to the power 0, 0.25, 0.5 or 1                                4
#   gain           along the classes 1, 1.5, 2, 3, 4, 6, 8, 12; along all prompts 1, 1.5, 2, 3   32
#   bias           a constant feature of 0, 0.3, 1 or 3                                           4
#   prior_scale    0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2; tune_scale global or none                 16
#   fit            learning_rate 0.01, 0.03, 0.06, 0.1; epochs 10, 20, 40, 80; sharpness 4, 8,
#                  16, 32; warmup 0 or 0.2; batch_size 250 or 1,000                             256
#   bound          candidates 16, 64, 256, 1,024; inequality kl or catoni                         8
defaults:
  - certify
  - override /dataset: cifar10
  - override /model: zero_shot_cifar10
  - _self_

model: {class_gain: 6, name_gain: 3}
posterior:
  prior: independent
  deterministic: true
  choices: 8589934592 # 2^33
  prior_scale: 2
  tune_scale: none
  epochs: 40
  batch_size: 1000
  learning_rate: 0.06
  warmup: 0
  sharpness: 16
  candidates: 1024
