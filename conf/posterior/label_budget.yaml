# The certificate of each route to one network, at several numbers of labels (docs/labels.md).
defaults: [certificate, _self_]
name: label_budget
method: tightest
labels: [100, 300, 1000, 3000, 10000] # and all; with groups, these count groups
