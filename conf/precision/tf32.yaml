# fp32 with TF32 matrix products and convolutions. CUDA only.
weights: fp32
autocast: null
tf32: true
