# AdamW with Nesterov momentum.
_target_: torch.optim.NAdam
_partial_: true
category: adaptive
lr: 5.0e-4
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
decoupled_weight_decay: true
foreach: null # null is torch's own choice
