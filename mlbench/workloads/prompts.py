"""The prompt that `lm_generate` continues: random tokens, or the user's own text."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mlbench.core.errors import UserError

RANDOM_LENGTH = 128  # tokens, where neither a length nor a text is given


def read_text(prompt: Any, prompt_file: Any) -> str | None:
    """The user's text, or None for random tokens."""
    if prompt is not None and prompt_file is not None:
        raise UserError("workload.prompt and workload.prompt_file are both set. Remove one.")
    if prompt_file is not None:
        try:
            prompt = Path(str(prompt_file)).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise UserError(
                f"Cannot read {prompt_file}: {cause}. Point workload.prompt_file at a text file."
            ) from error
    if prompt is not None and not isinstance(prompt, str):
        raise UserError(
            f"workload.prompt is {prompt!r}, which is not text. Put it in quotes: "
            "\"workload.prompt='Hello, world'\"."
        )
    if prompt == "":
        raise UserError("The prompt is empty. Give some text, or remove it to use random tokens.")
    return prompt


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def first_tokens(tokens: list[int], length: int | None, config: PreTrainedConfig) -> list[int]:
    """A text's tokens, cut to `length` if that is given."""
    if not tokens:
        raise UserError("The tokenizer finds no token in the prompt. Give another text.")
    if length is not None and length > len(tokens):
        raise UserError(
            f"sweep.prompt_len={length}, but the text has only {len(tokens)} tokens. Give a longer "
            "text, or sweep.prompt_len=null to use all of it."
        )
    tokens, size = tokens[:length], _vocabulary(config)
    if max(tokens) >= size:
        raise UserError(
            f"The prompt holds token {max(tokens)}, but the model knows only {size} tokens. "
            "Leave model.vocab_size as it is stored, or remove the text to use random tokens."
        )
    return tokens


def random_tokens(batch_size: int, length: int, config: PreTrainedConfig) -> Tensor:
    # A generator of its own, so that the tokens do not depend on what the build drew.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return torch.randint(_vocabulary(config), (batch_size, length), generator=generator)


def check_positions(config: PreTrainedConfig, prompt_len: int, new_tokens: int) -> None:
    text = config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next((found for name in names if (found := getattr(text, name, None))), None)
    if limit is not None and 0 < limit < prompt_len + new_tokens:  # "no limit" may be -1
        raise UserError(
            f"A prompt of {prompt_len} tokens and {new_tokens} new ones do not fit the model's "
            f"{limit} positions. Lower sweep.prompt_len or sweep.new_tokens, so that they add up "
            f"to {limit} or less."
        )


def _vocabulary(config: PreTrainedConfig) -> int:
    return config.get_text_config(decoder=True).vocab_size
