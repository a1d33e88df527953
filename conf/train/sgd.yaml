name: sgd
epochs: 50
batch_size: 128
learning_rate: 0.01
momentum: 0.9
precision: float32 # or bfloat16; probes never use less than float32
track: null # k: measure the bound's terms every k epochs, for report/curves.csv
track_examples: 10000 # of each split, for the tracked losses; null for all
track_probes: 1000 # held-out examples, for the tracked gradients; null for all
