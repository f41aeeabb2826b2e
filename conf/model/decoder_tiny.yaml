defaults:
  - decoder
  - _self_

hidden_size: 32
num_hidden_layers: 2
num_attention_heads: 2
vocab_size: 256
