# @package _global_
defaults:
  - override /precision: stored # as the script has it

compile: null # likewise

workload:
  _target_: mlbench.agent.script.Script
  command: ??? # the words after --, as in [python, train.py, --batch-size, "{batch}"]
  step: null # update, backward, batch, forward, or a line such as train.py:42; null finds it
  guard: auto # what keeps your files safe: overlay, confine or none; auto takes the best here
  network: false # true lets the command download, and upload
  config: null # the script's own YAML or JSON file, whose values config.KEY=… replaces

config: {}

apply: # changes to the script, which needs no edit. null leaves it as it is
  optimizer: null # fused or foreach
  num_workers: null # these four are of the loader that it trains from
  persistent_workers: null
  pin_memory: null
  batch_size: null
  channels_last: null
  cudnn_benchmark: null
  checkpointing: null # of the model's repeated blocks
  detect_anomaly: null # false turns it off

rules:
  question: What does a step of your script cost?
  columns: [data_ms, forward_ms, backward_ms, optimizer_ms, samples_per_s]
  own_setup: true
  waits:
    data: Try more workers, as in apply.num_workers=4, or less work for each sample.
