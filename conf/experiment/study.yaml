# Which measure predicts the generalisation gap? Three families of nets, trained to one loss.
shared:
  seed: [0, 1]
  measures: all
  bounds: [theorem_3_6]
  dataset.standardise: true
  train.stop_loss: 0.01
cases:
  - dataset: mnist
    model: mlp
    dataset.train_size: 10000
    train.epochs: 120
    each:
      model.depth: [2, 3, 4]
      model.width: [64, 256]
      model.dropout: [0.0, 0.2]
      train.learning_rate: [0.01, 0.03]
      train.batch_size: [64, 256]
      train.weight_decay: [0.0, 0.0003]
