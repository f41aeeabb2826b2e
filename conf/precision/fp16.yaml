# Mixed precision: fp32 weights, fp16 autocast, and a scaled loss in training.
weights: fp32
autocast: fp16
tf32: true
