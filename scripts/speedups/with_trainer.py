"""transformers' Trainer on a small Llama, whose texts are slow to read."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 8000

    def __getitem__(self, index):
        time.sleep(0.005)
        tokens = (torch.arange(64) * index) % 1000
        return {"input_ids": tokens, "labels": tokens}


config = LlamaConfig(
    vocab_size=1000,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
settings = TrainingArguments(
    output_dir="llama",
    per_device_train_batch_size=8,
    num_train_epochs=100,
    save_strategy="no",
)
Trainer(LlamaForCausalLM(config), settings, train_dataset=Texts()).train()
