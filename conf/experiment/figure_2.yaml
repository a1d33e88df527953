# Theorem 3.6 against λ and depth, and the whole gap for Table 1's two trained nets.
shared:
  seed: [0, 1, 2]
  lam: grid
  bounds: [theorem_3_6]
  prior.variance: [1e-4, 1e-2]
cases:
  - {dataset: mnist, model: mlp, train: none, each: {model.depth: [1, 2, 3, 4, 5]}}
  - {dataset: cifar10, model: mlp, train: none, model.depth: 1}
  - {dataset: cifar10, model: cnn, train: none, each: {model.depth: [2, 3, 4, 5]}}
  - {dataset: mnist, model: mlp, model.depth: 3, prior.variance: 1e-2}
  - {dataset: cifar10, model: cnn, model.depth: 3, prior.variance: 1e-2}
