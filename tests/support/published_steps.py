"""The steps whose memory on a GPU others have published. See mlbench/worker/README.md."""

import torch
from torch import nn
from torch.nn import functional as F

CONFIGS = {
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
    "pythia-410m": {
        "model_type": "gpt_neox",
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "vocab_size": 50304,
    },
}


class SumOfLogits:
    """fp16 weights, no optimizer, and the last step's output is still held."""

    def __init__(self, device, name, attention, batch_size, seq_len):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**CONFIGS[name])
        self.model = AutoModelForCausalLM.from_config(
            config, torch_dtype=torch.float16, attn_implementation=attention
        )
        self.model.to(device).train()
        self.tokens = torch.randint(config.vocab_size, (batch_size, seq_len), device=device)

    def step(self):
        self.model.zero_grad()
        self.output = self.model(self.tokens)
        self.output.logits.sum().backward()


class Block(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.register_buffer("mask", torch.ones(length, length).tril())

    def attend(self, x):
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(-2, -1) * q.size(-1) ** -0.5
        scores = scores.masked_fill(self.mask == 0, -torch.inf).softmax(-1)
        return self.out((scores @ v).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.norms[0](x))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class WrittenOut:
    """GPT-2 small under autocast, with AdamW and gradients that are zeroed and kept."""

    def __init__(self, device):
        width, length, vocabulary = 768, 1024, 50304
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        blocks = [Block(width, 12, length) for _ in range(12)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width, bias=False))
        model = nn.ModuleList([self.embedding, self.positions, self.body]).to(device)
        self.optimizer = torch.optim.AdamW(model.parameters())
        self.tokens = torch.randint(vocabulary, (12, length), device=device)
        self.targets = torch.randint(vocabulary, (12, length), device=device)

    def loss(self):
        x = self.body(self.embedding(self.tokens) + self.positions.weight)
        logits = F.linear(x, self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), self.targets.flatten())

    def step(self):
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
