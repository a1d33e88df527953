# @package _global_
# One network on fixed features, with a prior that sees no data (docs/records.md).
# It takes any grey images: add dataset=fashion_mnist, say.
defaults:
  - certify
  - override /dataset: mnist
  - override /model: scattering
  - _self_

model: {deskew: true}
posterior:
  centre: zero
  independent: [features, deskew]
  epochs: 40
  learning_rate: 0.1
  warmup: 0.1
  deterministic: true
  candidates: 64
  choices: 281474976710656 # 2^48
