batch_size: 24 # sequences per step
seq_len: 512 # tokens per sequence
accumulate: 1 # micro-batches that the batch is split into
checkpointing: false # true recomputes each layer's activations in the backward pass
attention: null # eager, sdpa, flex_attention or flash_attention_2; null is the model's own choice
