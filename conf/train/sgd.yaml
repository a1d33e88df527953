name: sgd
epochs: 50
batch_size: 128
learning_rate: 0.01
momentum: 0.9
precision: float32 # or bfloat16; probes never use less than float32
