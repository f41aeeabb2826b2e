defaults:
  - auto
  - _self_

type: cpu
