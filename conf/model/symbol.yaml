# The GPT-2 of "Reasoning by Superposition", with random weights: 15 million parameters.
_target_: mlbench.models.hf.causal_lm
model_type: gpt2
n_layer: 2
n_head: 8
n_embd: 768
n_positions: 1024
vocab_size: 40 # grows to fit the graphs' nodes
embd_pdrop: 0.1
attn_pdrop: 0.1
resid_pdrop: 0.1
bos_token_id: null # GPT-2's own lie outside this vocabulary
eos_token_id: null
