# The finite bound, which pays for the gradient norm at the posterior.
shared:
  train: none
  prior: none
  posterior: gradient
  seed: [0, 1, 2]
cases:
  - {dataset: mnist, model: mlp, model.depth: 1}
  - {dataset: mnist, model: mlp, model.depth: 3, posterior.centre: initialisation}
  - {dataset: mnist, model: convnet, posterior.learning_rate: 0.1}
  - {dataset: cifar10, model: convnet, posterior.learning_rate: 0.1, posterior.epochs: 6}
