# Loss and squared gradient norm against the prior's variance. The chain figure uses these runs too.
shared:
  train: none
  seed: [0, 1, 2]
  prior.variance: [1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
cases:
  - {dataset: mnist, model: mlp, each: {model.depth: [1, 2, 3, 4, 5]}}
  - {dataset: cifar10, model: mlp, model.depth: 1}
  - {dataset: cifar10, model: cnn, each: {model.depth: [2, 3, 4, 5]}}
