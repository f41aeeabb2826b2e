# The sign of one moment.
_target_: pytorch_optimizer.Lion
_partial_: true
category: sign-based
lr: 1.0e-4
betas: [0.9, 0.99]
weight_decay: 0.1
foreach: null # null is the library's own choice
