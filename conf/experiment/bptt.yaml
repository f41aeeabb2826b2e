# @package _global_
# At each depth, what does a truncated window save, and how far does its gradient turn?
#   python -m mlbench experiment=bptt
defaults:
  - override /workload: bptt

baseline:
  window: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sweep.n_latent: 0,5,10,15,20
      sweep.window: null,1,2,5
      sweep.batch_size: 128
