name: cifar100
source: cifar100
standardise: false
