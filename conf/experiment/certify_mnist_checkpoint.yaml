# @package _global_
# MNIST, an ordinary checkpoint that trains on all 60,000 labels (docs/records.md).
defaults:
  - override /dataset: mnist
  - override /model: convnet
  - override /prior: none
  - override /posterior: checkpoint
  - _self_

model: {channels: [32, 64, 64], kernel_size: 3, padded: true, repeats: 2, batchnorm: true}
train:
  epochs: 6
  optimizer: torch.optim.AdamW
  learning_rate: 0.002
  weight_decay: 0.05
  schedule: cosine
posterior:
  prior: learnt
  prior_share: 0.6
  prior_epochs: 16
  prior_scale: 0.01
  tune_scale: none
  augment: [shift]
  epochs: 0
  deterministic: true
  candidates: 1
  choices: 16
  delta: 0.01
  delta_mc: 0.0075
  delta_unlabelled: 0.0175
