# The weights as the checkpoint has them. Each layer computes in its own dtype.
weights: null
autocast: null
tf32: false
