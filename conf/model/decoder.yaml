# A GPT-2 style decoder with a tied head and no dropout.
_target_: mlbench.models.hf.causal_lm
model_type: gpt2
hidden_size: 512
num_hidden_layers: 6
num_attention_heads: 8
vocab_size: 16000
max_position_embeddings: 512
activation_function: gelu
attn_pdrop: 0.0
embd_pdrop: 0.0
resid_pdrop: 0.0
bos_token_id: null # GPT-2's own ids lie outside this vocabulary
eos_token_id: null
