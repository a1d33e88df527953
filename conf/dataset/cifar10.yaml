name: cifar10
source: cifar10
standardise: false
