defaults:
  - minimind
  - _self_

hidden_size: 32
num_hidden_layers: 2
num_attention_heads: 2
num_key_value_heads: 1
vocab_size: 256
