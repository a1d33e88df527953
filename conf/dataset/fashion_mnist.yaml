name: fashion_mnist
source: fashion_mnist
standardise: false
