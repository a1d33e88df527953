# Any torch Dataset. Keys not listed here go to _target_ as arguments.
name: custom
source: custom
standardise: false
_target_: ???
test: null # {_target_: ..., arguments}, or just the arguments that differ, e.g. {train: false}
test_share: 0.2 # used when there is no test split
split_seed: 0
stratify: null # null: by class, except for certificates, which need an i.i.d. sample
max_bytes: 8589934592 # data that claims to be larger is refused
