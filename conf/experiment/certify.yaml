# @package _global_
# A certificate for any model and data set (docs/certificates.md).
defaults:
  - override /prior: none
  - override /train: none
  - override /posterior: certificate
