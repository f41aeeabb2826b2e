# AdamW as TinyVLA trains with it.
defaults:
  - adamw
  - _self_

lr: 1.0e-4
betas: [0.9, 0.95]
weight_decay: 1.0e-10
fused: true
