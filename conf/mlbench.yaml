defaults:
  - _self_
  - model: null # the workload picks its own
  - optimizer: adamw # used only by workloads that take one
  - device: auto
  - precision: fp32
  - workload: bptt
  - optional sweep: ${workload}
  - experiment: null

compile: false # true, or a torch.compile mode
parallel: null # how ranks share the model: ddp or fsdp; null is ddp once device.count is set
seed: 0

env:
  revision: null # a git revision of the repository that you are in, or worktree
  build: null # a shell command that builds each revision in a copy of its own, such as make
  python: null # another environment's Python
  vars: {} # environment variables, set before torch is imported: +env.vars.NAME=value

measure:
  seconds: 20 # time budget per point
  interval: 0.01 # stop early once every interval is within this share of its ratio; 0 never does
  timeout: 600 # longest wait, in seconds, for one build or one step
  memory_gib: null # memory cap per point; null is most of what is free
  sets: null # fixed counts in place of the budget: sets of fresh workers,
  steps: null # timed steps in each worker,
  warmup: null # and untimed steps before them
  profile: false # save a trace and list the costliest operators

tune: # only for `python -m mlbench tune`
  seconds: 300 # time budget for the whole search
  max_drift: null # the most that the output may differ from the baseline's at the same batch size
  drift: null # the column that max_drift limits; null is drift_rel, or the workload's first
  batch: null # the key that is the batch size; null finds it

gate: # only for `python -m mlbench gate`. null is no limit
  max_ratio: 1.05 # on the step's time over the revision's
  max_memory_ratio: null
  max_new_host_reads: null

bisect: # only for `python -m mlbench bisect`
  metric: time # or memory

# What the planner and the reports know of a workload. Internal: see Rules in mlbench/core/config.py.
rules:
  question: null
  cpu: []
  gpu: []
  reference: []
  allowed: {}
  same_model: []
  columns: []
  compare_phases: []
  shares: {}
  hours: {}
  config_columns: {category: optimizer.category}

hydra:
  run:
    dir: "" # empty: a new folder under outputs/
  sweep:
    dir: ""
