# gradbound.checkpoint_bound: a certificate for the trained model itself. A second network is
# certified as by posterior=certificate, and the test split's inputs show how often they disagree.
defaults: [certificate, _self_]
name: checkpoint
delta_unlabelled: 0.01 # for the rate of disagreement, on top of delta and delta_mc
