# @package _global_
defaults:
  - override /model: smolvla

workload:
  _target_: mlbench.workloads.vla_infer.VLAInfer
  dataset: null # a LeRobot dataset's folder; null generates observations
  episode: 0
  frames: 4 # how many, spread over the episode, or a list of frame numbers
  task: null # the instruction; null is the dataset's
  cameras: null # the dataset's cameras in the policy's order; null follows the checkpoint
  gripper: [-1] # the action's gripper dimensions, or none
  gripper_threshold: 0.5 # a larger difference, in the action's units, is a mismatch

rules:
  question: How much sooner does SmolVLA answer, and how far do its actions move?
  reference: [precision=fp32, sweep.num_steps=null]
  allowed:
    num_steps: {min: 1, optional: true}
    episode: {min: 0}
  same_model: [checkpoint, vlm]
  columns: [weight_dtypes, joint_mae, joint_max, gripper_mismatch, finite]
