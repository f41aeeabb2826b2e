"""transformers' Trainer on a small Llama with random weights.

python -m mlbench batch=4,16 -- examples/scripts/with_transformers.py --batch-size {batch}
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10_000)
    args = parser.parse_args()

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=2 * args.width,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1024, 32))]
    settings = TrainingArguments(
        output_dir="outputs/llama",
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        num_train_epochs=args.epochs,
        save_total_limit=1,
    )
    Trainer(LlamaForCausalLM(config), settings, train_dataset=data).train()


if __name__ == "__main__":
    main()
