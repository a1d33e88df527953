# The paper as it is written. Its conventions are the defaults of the other groups.
name: stated
inferred: false
set: {}
skips: []
variance_axis: variance
gradient_norm_divisor: 1
