# Everything in fp32, with TF32 off.
weights: fp32
autocast: null
tf32: false
