"""Coconut: a causal language model that thinks in its own hidden states before it answers.

The input at a latent token is the last hidden state of the position before it, so D latents take
D + 1 passes over a growing key-value cache. The cache is part of the autograd graph.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from mlbench.core.errors import UserError

IGNORE = -100  # a label that takes no part in the loss

# Other kinds of layer overwrite their state in place, which autograd cannot follow back.
_CACHED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Coconut(nn.Module):
    """Wraps a transformers causal LM. Gradient crosses the last `window` feedback links.

    Passes before those record no graph, so the thought and the cache that they leave behind are
    constants. `window=None` is full back-propagation through time.
    """

    def __init__(self, base: PreTrainedModel, latent_id: int, window: int | None = None) -> None:
        super().__init__()
        if not isinstance(base, PreTrainedModel) or base.get_output_embeddings() is None:
            raise UserError(
                f"Coconut needs a transformers causal language model, not {type(base).__name__}. "
                "Use model=symbol or model=hf."
            )
        if window is not None and (type(window) is not int or window < 0):
            raise UserError(f"window is {window!r}. Give a whole number from 0, or none for full.")
        self._cache_keyword = cache_keyword(type(base), base.config)
        self.base = base
        self.latent_id = latent_id
        self.window = window

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, position_ids: Tensor
    ) -> Tensor:
        """The mean cross-entropy of the labelled tokens. Every argument is (batch, length)."""
        latents, labelled, padded = self._layout(input_ids, attention_mask, labels)
        # Column i predicts the label in column i + 1, so the last label needs no pass of its own.
        first, end = labelled[0] - 1, labelled[-1]
        starts = [0, *(column for column in latents if column < end)]
        unrecorded = 0 if self.window is None else max(0, len(starts) - 1 - self.window)
        recording = torch.is_grad_enabled()

        cache = DynamicCache(config=self.base.config)
        thought, logits = None, []
        for index, (start, stop) in enumerate(zip(starts, [*starts[1:], end], strict=True)):
            if index == unrecorded > 0:
                # Weights that autocast cached without a graph would get no gradient.
                torch.clear_autocast_cache()
            with torch.set_grad_enabled(recording and index >= unrecorded):
                inputs: dict[str, Any] = {
                    "inputs_embeds": self._embed(input_ids[:, start:stop], thought),
                    "attention_mask": attention_mask[:, :stop] if padded else None,
                    "position_ids": position_ids[:, start:stop],
                    "use_cache": True,
                    self._cache_keyword: cache,
                }
                scored = stop - max(start, first)
                if scored <= 0:
                    thought = self.base.base_model(**inputs).last_hidden_state[:, -1:]
                else:
                    # The whole model, because some heads scale or cap their logits.
                    more = stop < end
                    output = self.base(**inputs, logits_to_keep=scored, output_hidden_states=more)
                    logits.append(output.logits[:, -scored:])
                    thought = output.hidden_states[-1][:, -1:] if more else None
            if cache.get_seq_length() != stop:
                raise UserError(
                    f"{type(self.base).__name__} did not fill its key-value cache, which Coconut "
                    "needs. Turn gradient checkpointing off, or use a decoder such as GPT-2."
                )
        return F.cross_entropy(
            torch.cat(logits, dim=1).flatten(0, 1).float(),
            labels[:, first + 1 : end + 1].flatten(),
            ignore_index=IGNORE,
        )

    def _embed(self, ids: Tensor, thought: Tensor | None) -> Tensor:
        """One pass's input, with the thought in place of the latent token that opens it."""
        embedding = self.base.get_input_embeddings()
        if thought is None:
            return embedding(ids)
        if ids.shape[1] == 1:
            return thought
        return torch.cat([thought, embedding(ids[:, 1:])], dim=1)

    def _layout(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[list[int], list[int], bool]:
        """The latent columns, the labelled ones, and whether anything is padding."""
        is_latent = input_ids == self.latent_id
        by_column = [
            is_latent.any(0),
            is_latent.all(0),
            (labels != IGNORE).any(0),
            (attention_mask == 0).any(0),
        ]
        # One transfer, because each makes the host wait for the GPU.
        latent, latent_in_all, has_label, has_padding = torch.stack(by_column).tolist()
        if latent != latent_in_all or latent[0]:
            raise UserError(
                "Latent tokens must follow a prompt and be in the same columns of every row. "
                "Pad the prompts on the left."
            )
        labelled = [column for column in range(1, len(has_label)) if has_label[column]]
        if not labelled:
            raise UserError("No token after the first has a label. Label the answer.")
        return [column for column, flag in enumerate(latent) if flag], labelled, any(has_padding)


def cache_keyword(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> str:
    """The name under which this architecture takes its cache. Refuses those that cannot think."""
    parameters = inspect.signature(model_class.forward).parameters
    # transformers renamed the argument between the versions that we support.
    keywords = [name for name in ("cache", "past_key_values") if name in parameters]
    layers = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    if not keywords or "inputs_embeds" not in parameters or not _CACHED_LAYERS.issuperset(layers):
        raise UserError(
            f"Coconut back-propagates through a plain key-value cache, which {config.model_type} "
            "does not have. Use an attention-only decoder such as GPT-2, Llama or Qwen3."
        )
    return keywords[0]
