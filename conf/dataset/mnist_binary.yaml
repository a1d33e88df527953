# Digits 0–4 against 5–9 on the first 55,000 training images, as in Dziugaite and Roy (2017).
name: mnist_binary
source: mnist_binary
standardise: false
