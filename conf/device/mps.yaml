defaults:
  - auto
  - _self_

type: mps
