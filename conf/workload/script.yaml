# @package _global_
workload:
  _target_: mlbench.agent.script.Script
  command: ??? # the words after --, as in [python, train.py, --batch-size, "{batch}"]
  step: null # update, backward, batch, forward, or a line such as train.py:42; null finds it
  guard: auto # what keeps your files safe: overlay, confine or none; auto takes the best here
  network: false # true lets the command download, and upload

rules:
  question: What does a step of your script cost?
  columns: [data_ms, forward_ms, backward_ms, optimizer_ms, samples_per_s]
  own_setup: true
  waits:
    data: Try more DataLoader workers, persistent_workers=True, or less work for each sample.
