defaults:
  - shared/own_data@_here_
  - _self_

name: npz
source: npz
path: ???
channels: auto # first or last, where the shape does not tell
pixels: auto # true: values from 0 to 255, to be divided by 255; false: use as they are
