# @package _global_
# Which batch size trains TinyVLA fastest, what fits, and what does encoding camera 0 once save?
#   python -m mlbench experiment=vla_train
defaults:
  - override /workload: vla_train

baseline:
  dedup: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sweep.batch_size: 48,96,144,192
      sweep.dedup: false,true
