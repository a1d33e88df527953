# @package _global_
# One network on a frozen ImageNet backbone, with a prior that sees no data (docs/records.md).
defaults:
  - certify
  - override /dataset: cifar10
  - override /model: pretrained
  - _self_

posterior:
  centre: zero
  independent: [features]
  epochs: 40
  learning_rate: 0.06
  warmup: 0.1
  deterministic: true
  candidates: 256
  choices: 1048576 # 2^20
