# Which measure predicts the generalisation gap? Three families of nets, trained to one loss.
# noise_to_signal was developed on the CNNs of width 16, so all other nets are its test.
shared:
  seed: [0, 1]
  measures: [all, noise_to_signal]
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
  # At a constant rate, the loss of many of these nets stays above 0.01.
  - dataset: cifar10
    model: cnn
    model.hidden: 256
    dataset.train_size: 5000
    train.schedule: cosine
    train.epochs: 80
    each:
      model.width: [16, 32]
      model.depth: [2, 3]
      model.dropout: [0.0, 0.2]
      train.learning_rate: [0.01, 0.02]
      train.batch_size: [32, 64]
      train.weight_decay: [0.0, 0.001]
  - &resnets
    dataset: cifar10
    model: narrow_resnet
    dataset.train_size: 5000
    train.schedule: cosine
    train.epochs: 30
    each: &resnet_grid
      model.width: [16, 24]
      model.dropout: [0.0, 0.2]
      train.learning_rate: [0.02, 0.08]
      train.batch_size: [64, 128]
      train.weight_decay: [0.0, 0.001]
  - <<: *resnets
    model.blocks: 2
    each: {<<: *resnet_grid, model.width: 16}
