# The weights themselves in bf16.
weights: bf16
autocast: bf16
tf32: true
