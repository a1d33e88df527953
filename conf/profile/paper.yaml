# The full protocol.
name: paper
rules: []
