"""The Qwen3.5 backbone's weights: random, or from a checkpoint."""

import functools
import sys
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import Qwen3_5Config, Qwen3_5Model

from mlbench.core.errors import UserError
from mlbench.models.hf_source import locate, too_deep

DISTINCT_TOKENS = 4096


def random_backbone(config: Qwen3_5Config) -> Qwen3_5Model:
    """fp32, with transformers' own initial values, each drawn once."""
    with torch.device("meta"):  # or torch would draw every weight before transformers does
        backbone: Any = Qwen3_5Model(config).float()
    text = backbone.language_model
    tokens, width = text.embed_tokens.weight.shape
    del text.embed_tokens
    backbone.to_empty(device=torch.get_default_device()).initialize_weights()
    # The embedding is 40% of the weights and a step reads a few rows, so its rows repeat.
    rows = torch.randn(min(tokens, DISTINCT_TOKENS), width) * text.config.initializer_range
    table = rows[torch.arange(tokens) % len(rows)]
    text.embed_tokens = nn.Embedding.from_pretrained(table)
    return backbone


def pretrained_backbone(name: str, config: Qwen3_5Config) -> Qwen3_5Model:
    """In its stored dtype. The layers past the cut and the language head are not read."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor past the cut
    transformers.logging.disable_progress_bar()
    try:
        backbone, report = _from_pretrained(name, config)
    except RecursionError:
        raise too_deep(name) from None
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the weights of {name}: {str(error).splitlines()[0].rstrip('.')}. "
            "Fetch them again, or use model.pretrained=false, which needs only the config."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers leaves these random, in silence.
    if unfilled := {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}:
        raise UserError(
            f"The checkpoint {name} does not fill {len(unfilled)} tensors of its config, such as "
            f"{min(unfilled)}. Name a whole Qwen3.5 checkpoint, or use model.pretrained=false."
        )
    for weight in backbone.parameters():
        weight.data = weight.data.clone()  # mapped from the file, it would not count as memory
    return backbone


def optional_kernels() -> dict[str, bool]:
    """Which fast linear-attention kernels transformers managed to import. It uses them on CUDA."""
    return {
        "flash_linear_attention": "fla.ops.gated_delta_rule" in sys.modules,
        "causal_conv1d": "causal_conv1d" in sys.modules,
    }


def _from_pretrained(name: str, config: Qwen3_5Config) -> Any:
    load = functools.partial(
        Qwen3_5Model.from_pretrained,
        locate(name),
        config=config,
        dtype="auto",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    try:
        return load(local_files_only=True)  # every worker loads: only the first asks the hub
    except OSError:
        return load()
