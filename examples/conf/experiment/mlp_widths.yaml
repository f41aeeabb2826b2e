# @package _global_
# What does a wider hidden layer cost?
defaults:
  - override /workload: mlp_infer

baseline:
  width: 512

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.width: 256,512,1024
