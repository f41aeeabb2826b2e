# MiniMind's dense model: 63,912,192 parameters. Head size and MLP width follow hidden_size.
_target_: mlbench.models.hf.minimind
hidden_size: 768
num_hidden_layers: 8
num_attention_heads: 8
num_key_value_heads: 4
vocab_size: 6400
max_position_embeddings: 32768
