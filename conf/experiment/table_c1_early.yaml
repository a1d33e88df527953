# The first five epochs of Table C.1's four nets at full width, tracked. Hours on a CPU.
shared:
  dataset: cifar10
  prior: none
  posterior: none
  seed: 0
  lam: [sqrt_m, m]
  train.epochs: 5
  train.track: 1
  train.track_examples: 5000
  train.track_probes: 500
cases:
  - each: {model: [resnet18, resnet18_noskip, resnet18_nobn, resnet18_noskip_nobn]}
