"""One call of transformers' `generate`: greedy, for exactly `new_tokens` after a prompt."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    Cache,
    CompileConfig,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StaticCache,
    StoppingCriteria,
    StoppingCriteriaList,
)

from mlbench.core.contract import SHAPE_CHANGED, ColumnStyle
from mlbench.core.errors import Skip, UserError
from mlbench.core.phases import stream
from mlbench.models.hf import config_of, origin_of
from mlbench.models.hf_tokenizer import tokenize
from mlbench.worker.drift import default_drift
from mlbench.worker.precision import Precision
from mlbench.workloads import prompts
from mlbench.workloads.causal_lm import set_attention

_WRONG_MODEL = (
    "lm_generate needs a causal language model from transformers. Use model=minimind, "
    "model=decoder or model=hf."
)
_MIXED_CACHE = (
    "this version of transformers cannot keep a static cache under autocast. Use "
    "precision=bf16_weights or sweep.cache=dynamic, or upgrade transformers."
)

KEPT_POSITIONS = 64  # of logits, from the first sequence: all of them can take gigabytes
_DRIFT_COLUMNS = ("token_agreement", "drift_max", "drift_rel")


class LMGenerate:
    latency = True
    always_drift = True
    task_keys = ("batch_size", "prompt_len", "new_tokens", "prompt_digest")
    column_styles: ClassVar = {
        "token_agreement": ColumnStyle(ideal=1, ideal_means="1 is the baseline's text"),
        "drift_max": ColumnStyle(shown=False),
    }

    def __init__(
        self,
        model: Any,
        device: torch.device,
        precision: Precision,
        compile: bool | str,
        batch_size: int,
        prompt_len: int | None,
        new_tokens: int,
        cache: str = "dynamic",
        attention: str | None = None,
        prompt: str | None = None,
        prompt_file: str | None = None,
        prompt_digest: str | None = None,  # from `preflight`: another text is another point
    ) -> None:
        if not (isinstance(model, PreTrainedModel) and model.can_generate()):
            raise UserError(_WRONG_MODEL)
        text = prompts.read_text(prompt, prompt_file)
        if text is None:
            length = prompt_len or prompts.RANDOM_LENGTH
            tokens = prompts.random_tokens(batch_size, length, model.config)
        elif prompt_digest not in (None, prompts.digest(text)):
            raise UserError(f"{prompt_file} changed during the run. Run the command again.")
        else:
            row = prompts.first_tokens(tokenize(text, origin_of(model)), prompt_len, model.config)
            tokens = torch.tensor([row] * batch_size)
        prompts.check_positions(model.config, tokens.shape[1], new_tokens)
        self.model: Any = precision.cast(model).to(device).eval()
        if attention == "flex_attention" and device.type != "cuda":
            raise Skip("flex_attention is measured on CUDA only")
        if attention == "flash_attention_2" and device.type != "cuda":
            raise Skip("flash_attention_2 runs on CUDA only")
        if attention is not None:
            set_attention(model, attention, device, precision)
        # Replaced whole: generate fills whatever a call leaves unset from the checkpoint's.
        self.model.generation_config = _greedy(new_tokens, cache, compile)
        self.prompt = tokens.to(device)
        self.counts = {"tokens": batch_size * new_tokens}
        self._mask = torch.ones_like(self.prompt)  # no token is padding, whatever its number
        self._go_on = torch.zeros(batch_size, dtype=torch.bool, device=device)
        self._precision, self._new_tokens, self._cache = precision, new_tokens, cache
        self._cache_facts: dict[str, Any] | None = None

    def step(self) -> Tensor:
        if self._cache_facts is None:
            return self._first_step()
        return self._timed_generate()

    def output(self, follow: Tensor | None = None) -> dict[str, Any]:
        """The model's choices and logits along its own text, or along the one to `follow`."""
        transcript = Transcript(self._new_tokens, follow)
        self._generate(logits_processor=LogitsProcessorList([transcript]))
        return transcript.output()

    def drift(self, output: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
        if any(output[key].shape != reference[key].shape for key in ("tokens", "logits")):
            return {"token_agreement": None, "drift_reason": SHAPE_CHANGED}
        if not torch.equal(output["tokens"], reference["tokens"]):
            # After one other token the texts part for good, so go again along the baseline's.
            output = self.output(follow=reference["tokens"])
        return token_drift(output, reference)

    def facts(self) -> dict[str, Any]:
        attention = self.model.config._attn_implementation
        return (self._cache_facts or {}) | {"attention_used": attention}

    @staticmethod
    def preflight(
        model: dict[str, Any] | None,
        compile: bool | str,
        prompt_len: int | None,
        new_tokens: int,
        cache: str = "dynamic",
        prompt: str | None = None,
        prompt_file: str | None = None,
    ) -> dict[str, Any]:
        config = config_of(model) if model else None
        if model is None or (config is None and str(model["_target_"]).startswith("mlbench.")):
            raise UserError(_WRONG_MODEL)
        text = prompts.read_text(prompt, prompt_file)
        if text is None:
            prompt_len = prompt_len or prompts.RANDOM_LENGTH
        elif config is not None:  # a user's own builder is checked once it has run
            tokens = tokenize(text, origin_of(model))
            prompt_len = len(prompts.first_tokens(tokens, prompt_len, config))
        if config is not None and prompt_len is not None:
            prompts.check_positions(config, prompt_len, new_tokens)
        if compile and cache != "static":
            raise Skip("generate compiles only with a static cache. Use sweep.cache=static.")
        if compile and new_tokens == 1:
            raise Skip("generate does not compile the first token. Raise sweep.new_tokens.")
        resolved: dict[str, Any] = {"prompt_len": prompt_len}
        return resolved | ({"prompt_digest": prompts.digest(text)} if text else {})

    def _first_step(self) -> Tensor:
        """Check that generate does what the row's labels say, and size its cache."""
        try:
            with _watching_cache(self.model) as caches:
                text = self._timed_generate()
        except RuntimeError as error:
            is_mixed = self._precision.autocast_dtype not in (None, self.model.dtype)
            if is_mixed and self._cache == "static" and "index_copy_" in str(error):
                raise Skip(_MIXED_CACHE) from error
            raise
        name = type(self.model).__name__
        if (made := text.shape[1] - self.prompt.shape[1]) != self._new_tokens:
            raise Skip(f"{name} made {made} tokens, not {self._new_tokens}")
        if any(map(_is_static, caches)) != (self._cache == "static"):
            raise Skip(f"{name} cannot generate with a {self._cache} cache")
        if caches:
            self._cache_facts = {"cache_mib": sum(map(_cache_bytes, caches)) / 2**20}
        else:
            reason = f"{name} does not return one of transformers' caches"
            self._cache_facts = {"cache_mib": None, "cache_mib_reason": reason}
        return text

    def _timed_generate(self) -> Tensor:
        announcer = _Announcer(stream("token"), self._go_on)
        return self._generate(stopping_criteria=StoppingCriteriaList([announcer]))

    def _generate(self, **watchers: Any) -> Tensor:
        with self._precision.autocast():
            settings = self.model.generation_config
            return self.model.generate(self.prompt, settings, attention_mask=self._mask, **watchers)


class _Announcer(StoppingCriteria):
    """Is asked once for each token. A streamer would also copy it, and so wait for the device."""

    def __init__(self, arrived: Callable[[], None], go_on: Tensor) -> None:
        self._arrived, self._go_on = arrived, go_on

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._arrived()
        return self._go_on


def _greedy(new_tokens: int, cache: str, compile: bool | str) -> GenerationConfig:
    """It names no end token, so nothing stops a text early."""
    compiling: Any = None
    if compile:
        compiling = CompileConfig(mode="default" if compile is True else compile)
        compiling._compile_all_devices = True  # or transformers would pass over a CPU
    return GenerationConfig(
        max_new_tokens=new_tokens,
        do_sample=False,
        use_cache=True,
        cache_implementation="static" if cache == "static" else None,
        disable_compile=not compile,  # or a static cache on a GPU would compile by itself
        compile_config=compiling,
    )


@contextmanager
def _watching_cache(model: nn.Module) -> Iterator[list[Cache]]:
    """The list gets the cache that the next forward pass returns, if it returns one."""
    found: list[Cache] = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        hook.remove()  # the later passes may be compiled
        values = output.values() if isinstance(output, Mapping) else ()
        found.extend(value for value in values if isinstance(value, Cache))

    with model.register_forward_hook(note) as hook:
        yield found


def _is_static(cache: Cache) -> bool:
    return isinstance(getattr(cache, "self_attention_cache", cache), StaticCache)


def _cache_bytes(cache: Cache) -> int:
    """Its keys, values and recurrent states, without its counters."""
    return sum(tensor.nbytes for tensor in _tensors(cache) if tensor.is_floating_point())


def _tensors(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, Cache):
        for owner in (holder, *getattr(holder, "layers", ())):
            yield from _tensors(vars(owner))
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item)


class Transcript(LogitsProcessor):
    """Notes what the model predicts at each position, and can make it follow another text."""

    def __init__(self, new_tokens: int, follow: Tensor | None = None) -> None:
        self._follow = follow
        stride = math.ceil(new_tokens / KEPT_POSITIONS)
        self._kept = range(new_tokens - 1, -1, -stride)  # the last has the most to attend to
        self._tokens: list[Tensor] = []
        self._logits: list[Tensor] = []
        self._finite = True

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        position = len(self._tokens)
        self._tokens.append(scores.argmax(-1).cpu())
        self._finite &= bool(scores.amax(-1).isfinite().all())  # a masked token's -inf is fine
        if position in self._kept:
            self._logits.append(scores[0].to("cpu", copy=True))
        if self._follow is None:
            return scores
        wanted = self._follow[:, position, None].to(scores.device)
        return torch.zeros_like(scores).scatter_(1, wanted, 1.0)

    def output(self) -> dict[str, Any]:
        return {
            "tokens": torch.stack(self._tokens, dim=1),
            "logits": torch.stack(self._logits),
            "finite": self._finite,
        }


def token_drift(own: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
    """Both are outputs of a `Transcript` along the same text."""
    if not (own["finite"] and reference["finite"]):
        whose = "the baseline's logits" if own["finite"] else "its logits"
        return dict.fromkeys(_DRIFT_COLUMNS) | {"drift_reason": f"{whose} are not finite"}
    agreement = (own["tokens"] == reference["tokens"]).double().mean().item()
    return {"token_agreement": agreement} | default_drift(own["logits"], reference["logits"])
