"""Turning text into tokens, with the tokenizer that lies beside a model's config."""

from typing import Any

from transformers import AutoTokenizer

from mlbench.core.errors import UserError
from mlbench.models.hf import Origin

_FIX = (
    "Name a model that has one, as in model=hf model.name=distilbert/distilgpt2, or remove the "
    "text to use random tokens."
)


def tokenize(text: str, origin: Origin | None) -> list[int]:
    """With the special tokens that the tokenizer adds by itself, and no chat template."""
    if origin is None:
        raise UserError(f"The model has no tokenizer, so it cannot read a text. {_FIX}")
    name = origin.source.name
    try:
        tokenizer = _load(origin, local_files_only=True) or _load(origin, local_files_only=False)
    except Exception as error:  # each tokenizer's library has errors of its own
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"Cannot load a tokenizer from {name} ({cause}). {_FIX}") from error
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer, so it cannot read a text. {_FIX}")
    return tokenizer(text, verbose=False)["input_ids"]


def _load(origin: Origin, local_files_only: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            origin.source.location,
            **origin.source.hub_options,
            trust_remote_code=origin.trusted,
            local_files_only=local_files_only,
        )
    except Exception:
        if local_files_only:
            return None
        raise
    # Where its files are missing, transformers makes one with a placeholder or two as its words.
    words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    return tokenizer if len(words) > 2 else None
