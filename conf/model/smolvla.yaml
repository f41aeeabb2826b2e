# SmolVLA. With no checkpoint: 450,046,176 random parameters, and nothing is downloaded.
_target_: mlbench.models.smolvla.build
checkpoint: null # a folder that LeRobot saved
vlm: null # the backbone's hub name or folder, in place of the one that the checkpoint names
ignore_steps: [] # unknown processor steps to run without
state_dim: null # cut the state and its statistics to this width
