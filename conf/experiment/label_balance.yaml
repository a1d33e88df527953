# Section 4's check that every label has the same mean loss.
shared:
  train: none
  seed: [0, 1, 2]
  bounds: [alquier]
  prior.variance: 1e-2
  prior.draws: 1
  prior.gradients: false
cases:
  - each:
      dataset: [cifar10, cifar100]
      model:
        - resnet18
        - preact_resnet18
        - googlenet
        - vgg11
        - vgg13
        - vgg16
        - vgg19
        - densenet121
        - mobilenet
        - efficientnet_b0
