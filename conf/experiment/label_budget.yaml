# Each route's certificate against the number of labels (docs/labels.md).
# With dataset=…, the rules choose a model for it. Data that none of them names gets an MLP.
shared:
  prior: none
  train: none
  posterior: label_budget
  seed: [0, 1, 2, 3, 4]
cases:
  - each: {dataset: [mnist, cifar10]}
rules:
  - when: {dataset: [mnist, mnist_binary, mnist_sample, fashion_mnist, cifar100, folder]}
    set:
      model: scattering
      posterior.independent: [features, deskew]
      posterior.centre: zero
      posterior.learning_rate: 0.1
      posterior.warmup: 0.1
      posterior.prior_learning_rate: 0.1
  - when: {dataset: [mnist, mnist_binary, mnist_sample]}
    set: {model.deskew: true}
  - when: {dataset: cifar10}
    set:
      model: zero_shot_cifar10
      posterior.prior: independent
      model.class_gain: 6
      model.name_gain: 3
      posterior.prior_scale: 0.3
      posterior.learning_rate: 0.06
      posterior.warmup: 0
      posterior.sharpness: 16
      posterior.candidates: 256
      posterior.prior_learning_rate: 0.002
