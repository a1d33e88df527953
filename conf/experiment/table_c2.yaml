# Mean and maximum of the gradient norm.
shared:
  train: none
  seed: [0, 1, 2]
  bounds: [theorem_3_6]
  prior.variance: 1e-2
cases:
  - {dataset: mnist, model: mlp, each: {model.depth: [1, 2, 3]}}
  - {dataset: cifar10, model: cnn, each: {model.depth: [1, 2, 3]}}
