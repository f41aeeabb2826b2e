# A SmolVLA that runs in milliseconds. A checkpoint replaces it, whatever its size.
_target_: mlbench.models.smolvla.build_tiny
checkpoint: null # a folder that LeRobot saved
vlm: null # the backbone's hub name or folder, in place of the one that the checkpoint names
ignore_steps: [] # unknown processor steps to run without
state_dim: null # cut the state and its statistics to this width
