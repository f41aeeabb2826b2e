defaults:
  - auto
  - _self_

type: cuda
