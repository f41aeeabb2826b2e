"""Next-token training on random tokens: the step that `lm_train` and `optimizers` both time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from mlbench.core.errors import Skip, UserError
from mlbench.models.hf import config_of
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision
from mlbench.workloads.batches import check_accumulate
from mlbench.workloads.parallel import seed_this_rank
from mlbench.workloads.prompts import random_tokens
from mlbench.workloads.training_step import TrainingStep, compiled, ranks_for

NO_LABEL = -100  # cross_entropy's ignore_index

_NEEDS_TRANSFORMERS = (
    "This workload needs a causal language model from transformers. Use model=minimind, "
    "model=decoder or model=hf, or measure a module of your own with mlbench.training."
)


class CausalLMStep(TrainingStep):
    task_keys = ("batch_size", "seq_len")

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        precision: Precision,
        optimizer: OptimizerFactory,
        compile: bool | str,
        batch_size: int,
        seq_len: int,
        accumulate: int = 1,
        checkpointing: bool = False,
        attention: str | None = None,
        parallel: str = "ddp",
    ) -> None:
        if not isinstance(model, PreTrainedModel):
            raise UserError(_NEEDS_TRANSFORMERS)
        _check_positions(model.config, seq_len)
        ranks = ranks_for(parallel, device)
        ranks.place(precision.cast(model).train(), device)
        seed_this_rank()
        if attention is not None:
            set_attention(model, attention, device, precision)
        if checkpointing:
            _set_checkpointing(model)

        tokens = random_tokens(batch_size, seq_len, model.config)
        self.logits = compiled(partial(_logits, model), compile)
        super().__init__(
            model,
            tokens.to(device),
            compiled(partial(_next_token_loss, model), compile),
            precision=precision,
            optimizer=optimizer,
            accumulate=accumulate,
            logits=self.logits,
            compile=compile,
            ranks=ranks,
        )
        self.counts = {"tokens": batch_size * seq_len, "samples": batch_size}
        self._attention = model.config._attn_implementation

    @staticmethod
    def preflight(
        model: dict[str, Any], batch_size: int, seq_len: int, accumulate: int = 1
    ) -> None:
        if (config := config_of(model)) is not None:
            _check_positions(config, seq_len)
        elif str(model.get("_target_")).startswith("mlbench."):
            raise UserError(_NEEDS_TRANSFORMERS)
        if type(accumulate) is int and accumulate > batch_size:  # one corner of a grid
            raise Skip(f"a batch of {batch_size} does not split into {accumulate} micro-batches")
        check_accumulate(accumulate, batch_size)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"attention_used": self._attention}


def _logits(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits


def _next_token_loss(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Ours, since not every model shifts its labels, or takes its loss in fp32."""
    labels = nn.functional.pad(tokens[:, 1:], (0, 1), value=NO_LABEL)  # the logits need no copy
    logits = _logits(model, tokens).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _check_positions(config: PreTrainedConfig, seq_len: int) -> None:
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is not None and 0 < limit < seq_len:  # some models write "no limit" as -1
        raise UserError(
            f"sweep.seq_len={seq_len} is longer than the model's {limit} positions. Use "
            f"sweep.seq_len={limit} or less, or with random weights "
            f"++model.max_position_embeddings={seq_len}."
        )


def _set_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise Skip(f"{type(model).__name__} has no activation checkpointing")
    renamed = getattr(model, "activation_checkpointing_enable", None)  # in later transformers
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})


def set_attention(
    model: PreTrainedModel, attention: str, device: torch.device, precision: Precision
) -> None:
    if attention in ("flex_attention", "flash_attention_2") and device.type != "cuda":
        raise Skip(f"{attention} trains on CUDA only")
    if attention == "flash_attention_2":
        # Asked first: without the package, transformers may fetch a kernel from the hub.
        if not is_flash_attn_2_available():
            raise Skip("flash_attention_2 needs the flash-attn package")
        if precision.autocast_dtype is None and model.dtype is torch.float32:
            raise Skip("flash_attention_2 needs 16 bits. Use precision=bf16.")
    refusal = f"{type(model).__name__} cannot switch to {attention} attention"
    try:
        model.set_attn_implementation(attention)
    except (ValueError, ImportError) as error:
        raise Skip(refusal) from error
    if model.config._attn_implementation != attention:  # some models only log that they did not
        raise Skip(refusal)
