defaults:
  - shared/own_data@_here_
  - _self_

name: folder
source: folder
path: ???
size: null # resize every image to size × size
splits: null # [training folder, test folder], or [] if the top folders are classes; null: find out
pixel_bits: null # how many bits of a 16-bit image are in use, such as 12
