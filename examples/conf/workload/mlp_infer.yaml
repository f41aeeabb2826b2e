# @package _global_
defaults:
  - override /model: mlp

workload:
  _target_: mlp.predict
