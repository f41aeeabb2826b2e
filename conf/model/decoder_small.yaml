# The default on a CPU, where Muon's bf16 products can take minutes a step at full size.
defaults:
  - decoder
  - _self_

hidden_size: 128
num_hidden_layers: 2
num_attention_heads: 4
vocab_size: 4000
