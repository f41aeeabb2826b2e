# TinyVLA on Qwen3.5-0.8B: 643,475,168 parameters.
_target_: mlbench.models.tinyvla.build
name: builtin-0.8b # the backbone: built-in sizes, or a Qwen3.5's hub name, directory or config file
pretrained: false # true loads the named backbone's weights
text_layers: 12 # the language model is cut to its first layers
image_size: 256 # pixels on a side; every 32 x 32 become one token
readouts: 8 # tokens that the language model hands to the expert
width: 512 # of the expert and its conditioning
expert_blocks: 12
expert_heads: 8
chunk: 50 # actions predicted at once
action_width: 64
state_width: 64
