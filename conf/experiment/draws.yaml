# Theorem 3.6's estimate as the number of prior draws grows.
shared:
  train: none
  seed: [0, 1, 2]
  bounds: [theorem_3_6]
  prior.variance: [1e-4, 1e-3, 1e-2]
  prior.draws: 4096
  prior.examples: 1000
cases:
  - {dataset: mnist, model: mlp, model.depth: 3}
