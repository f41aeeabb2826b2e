# @package _global_
# Against AdamW, what do other update rules cost in time and in memory?
#   python -m mlbench experiment=optimizers
defaults:
  - override /workload: optimizers

baseline:
  optimizer: adamw

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: adamw,nadamw,lion,muon,sophia_g
      model: decoder
      sweep.batch_size: 24
      sweep.seq_len: 512
