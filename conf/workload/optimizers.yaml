# @package _global_
defaults:
  - override /model: decoder

workload:
  _target_: mlbench.workloads.optimizers.Optimizers

rules:
  question: What does each update rule cost per step, apart from the forward and backward pass?
  cpu: [model=decoder_small, sweep.batch_size=4, sweep.seq_len=64]
  gpu: [precision=bf16]
  reference: [optimizer=adamw]
  allowed:
    batch_size: {min: 1}
    seq_len: {min: 2}
    accumulate: {min: 1}
    checkpointing: {one_of: [false, true]}
    attention: {one_of: [null, eager, sdpa, flex_attention, flash_attention_2]}
  columns: [category, overhead_pct, state_mib, state_multiple]
  compare_phases: [optimizer]
  shares:
    overhead_pct: [optimizer, hessian]
