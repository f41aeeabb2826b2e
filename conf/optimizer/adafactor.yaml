# A second moment for each row and column, and no first moment.
_target_: torch.optim.Adafactor
_partial_: true
category: factored
lr: 1.0e-2
weight_decay: 0.0
foreach: null # null is torch's own choice
