# Mixed precision: fp32 weights, bf16 autocast.
weights: fp32
autocast: bf16
tf32: true
