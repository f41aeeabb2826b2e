# Momentum over a sampled curvature estimate, clipped.
_target_: mlbench.optim.sophia.SophiaG
_partial_: true
category: second-order
lr: 1.0e-4
betas: [0.965, 0.99]
rho: 0.04
weight_decay: 0.1
hessian_every: 10 # steps between curvature refreshes
foreach: null # null batches the tensors on CUDA only, as torch does
