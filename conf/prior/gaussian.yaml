name: gaussian
distribution: gaussian # N(0, variance·I), or default_init: as the model initialises itself
variance: 0.01 # or a list, whose members share their draws
draws: 256
examples: 10000 # probed for each draw; null for the whole split
split: test # train follows the paper, but makes the complexity term depend on the sample
covariance: diagonal # max, full, or σ_y² as a number
batchnorm: calibrated # on a batch, for each draw; or fresh: statistics 0 and 1
calibration_examples: 256
gradients: true # false: forward passes only
compare_full: auto # report full over diagonal G; auto: for inputs of up to 4,096 values
