# Gradient descent with momentum.
_target_: torch.optim.SGD
_partial_: true
category: momentum
lr: 1.0e-2
momentum: 0.9
nesterov: false
weight_decay: 0.0
fused: null # null is torch's own choice
foreach: null
