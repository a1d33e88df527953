name: mnist
source: mnist
standardise: false
