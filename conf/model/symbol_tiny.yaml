defaults:
  - symbol

n_head: 2
n_embd: 32
