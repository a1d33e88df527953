# Conventions under which the printed numbers come out: our inference, not the authors' word.
name: matched
inferred: true
set:
  prior.distribution: default_init
  prior.covariance: 1.0
  prior.batchnorm: fresh
  dataset.standardise: true
  train: none # so there is no posterior, and only C/λ is reported
skips: [figure_1, draws, posterior_bound]
variance_axis: std # Figure 1's axis value is read as a standard deviation
gradient_norm_divisor: 256 # FITTED to Table C.2; a loss averaged over a batch of 256 would do this
