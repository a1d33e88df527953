# @package _global_
# One network on fixed features of photographs, with a prior that sees no data (docs/records.md).
defaults:
  - certify_mnist_scattering
  - override /dataset: cifar10
  - _self_

model: {scales: 3, cells: 8, bands: 4, deskew: false, mirror: true}
posterior: {epochs: 30, batch_size: 500, sharpness: 5}
