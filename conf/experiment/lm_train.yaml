# @package _global_
# Against fp32, how much faster, smaller and further off is training in 16 bits?
#   python -m mlbench experiment=lm_train
defaults:
  - override /workload: lm_train

baseline:
  precision: fp32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp32,fp16,bf16
      sweep.batch_size: 8
      sweep.seq_len: 340
