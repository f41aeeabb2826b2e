# @package _global_
defaults:
  - override /model: minimind

workload:
  _target_: mlbench.workloads.lm_train.LMTrain

rules:
  question: How many tokens a second does this machine train, and in which precision?
  cpu: [sweep.batch_size=2, sweep.seq_len=32]
  gpu: [precision=bf16]
  allowed:
    batch_size: {min: 1}
    seq_len: {min: 2}
    accumulate: {min: 1}
    checkpointing: {one_of: [false, true]}
    attention: {one_of: [null, eager, sdpa, flex_attention, flash_attention_2]}
  columns: [tokens_per_s, loss]
