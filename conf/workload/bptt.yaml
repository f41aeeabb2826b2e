# @package _global_
defaults:
  - override /model: symbol

workload:
  _target_: mlbench.workloads.bptt.BPTT
  data: null # a graph file; null generates 2-arm stars of length 20

rules:
  question: What does back-propagating through D latent steps cost, and what does a window save?
  cpu: [sweep.batch_size=4]
  reference: [sweep.window=null]
  allowed:
    n_latent: {min: 0}
    window: {min: 0, optional: true}
    batch_size: {min: 1}
  columns: [grad_cosine]
