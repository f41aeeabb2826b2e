# Two moments for each parameter.
_target_: torch.optim.AdamW
_partial_: true
category: adaptive
lr: 5.0e-4
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
fused: null # null is torch's own choice
foreach: null
