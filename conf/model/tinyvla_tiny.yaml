# The same tokens through narrow, shallow layers.
defaults:
  - tinyvla
  - _self_

name: builtin-tiny
text_layers: 2
width: 32
expert_blocks: 2
expert_heads: 2
action_width: 8
state_width: 8
