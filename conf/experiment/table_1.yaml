# The whole bounds at λ = m, against the baselines.
shared:
  seed: [0, 1, 2]
  lam: m
  delta: 0.01
  prior.variance: 1e-2
  model.depth: 3
cases:
  - {dataset: mnist, model: mlp}
  - {dataset: cifar10, model: cnn}
  - {dataset: mnist, model: mlp, prior: none, posterior: dziugaite_roy}
  - {dataset: cifar10, model: cnn, prior: none, posterior: dziugaite_roy}
