name: npz
source: npz
standardise: false
path: ???
channels: auto # first or last, where the shape does not tell
pixels: auto # true: values from 0 to 255, to be divided by 255; false: use as they are
test_share: 0.2 # used when there is no test split
split_seed: 0
stratify: null # null: by class, except for certificates, which need an i.i.d. sample
max_bytes: 8589934592 # data that claims to be larger is refused
