# The study's three families for a GPU: larger nets, two training sizes and four seeds.
shared:
  seed: [0, 1, 2, 3]
  measures: all
  bounds: [theorem_3_6]
  dataset.standardise: true
  prior.draws: 16
  train.stop_loss: 0.01
  train.schedule: cosine
  train.epochs: 100
cases:
  - dataset: mnist
    model: mlp
    each:
      <<: &grid
        dataset.train_size: [10000, 50000]
        model.dropout: [0.0, 0.2]
        train.learning_rate: [0.01, 0.03]
        train.batch_size: [64, 256]
        train.weight_decay: [0.0, 0.0003]
      model.depth: [2, 4]
      model.width: [128, 512]
  - dataset: cifar10
    model: cnn
    model.hidden: 512
    each: {<<: *grid, model.depth: [2, 3], model.width: [32, 64]}
  - dataset: cifar10
    model: resnet18
    each: {<<: *grid, model.width: [16, 32]}
