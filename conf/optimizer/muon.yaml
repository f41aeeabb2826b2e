# Orthogonalised momentum for the hidden matrices, and AdamW for the rest.
_target_: mlbench.optim.muon.MuonWithAdamW
_partial_: true
category: matrix-based
computes_in: bf16 # whatever the precision
lr: 5.0e-4 # for both parts: Muon's update is scaled to AdamW's size
momentum: 0.95
nesterov: true
ns_steps: 5 # Newton-Schulz rounds
betas: [0.9, 0.999] # AdamW's
weight_decay: 0.01
