# Any torch Dataset. Keys not listed here or in shared/own_data.yaml go to _target_ as arguments.
defaults:
  - shared/own_data@_here_
  - _self_

name: custom
source: custom
_target_: ???
test: null # {_target_: ..., arguments}, or just the arguments that differ, e.g. {train: false}
pixel_bits: null # how many bits of a 16-bit PIL image are in use, such as 12
