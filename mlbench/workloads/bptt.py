"""One forward and backward pass of Coconut on graph questions, with no optimizer."""

import math
import random
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers.models.gpt2.modeling_gpt2  # noqa: F401  (so that workers start with it loaded)
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from mlbench.core.contract import ColumnStyle
from mlbench.core.errors import Skip, UserError
from mlbench.core.phases import phase
from mlbench.data.graphs import Graph, Vocabulary, make_batch, read_graphs, star
from mlbench.models.coconut import Coconut, cache_keyword
from mlbench.models.hf import config_of
from mlbench.worker.precision import Precision

STAR_LENGTH = 20


class BPTT:
    task_keys = ("n_latent", "window", "batch_size", "data")
    column_styles: ClassVar = {
        "grad_cosine": ColumnStyle(ideal=1, ideal_means="1 is the baseline's gradient")
    }

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        precision: Precision,
        n_latent: int,
        window: int | None,
        batch_size: int,
        data: str | None = None,
    ) -> None:
        _skip_idle_window(n_latent, window)
        graphs = _first_graphs(data, batch_size)
        tokens = Vocabulary(graphs)
        self.model = Coconut(model, tokens.latent, window)
        _check_positions(model.config, graphs, n_latent)
        self.notes = _describe(data, graphs)
        embedding: Any = model.get_input_embeddings()
        if (size := len(embedding.weight)) < tokens.size:
            model.resize_token_embeddings(tokens.size, mean_resizing=False)
            self.notes.append(f"vocabulary grown from {size} to {tokens.size} to fit the nodes")
        precision.cast(self.model).to(device).train()
        batch = make_batch(graphs, n_latent, tokens)
        self.batch = {name: tensor.to(device) for name, tensor in batch.items()}
        self.precision = precision
        self.scaler = precision.scaler()
        self.counts = {"samples": batch_size}

    def step(self) -> None:
        self.model.zero_grad()
        with phase("forward"), self.precision.autocast():
            loss = self.model(**self.batch)
        with phase("backward"):
            self.scaler.scale(loss).backward()

    @staticmethod
    def preflight(
        model: dict[str, Any],
        n_latent: int,
        window: int | None,
        batch_size: int,
        data: str | None = None,
    ) -> None:
        if data is not None:
            _check_whole_file(_path(data))
        graphs = _first_graphs(data, 1 if data is None else batch_size)  # stars are equally long
        # A user's own builder has no config to read, and is checked when it has been built.
        if (config := config_of(model)) is not None:
            if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
                model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
                cache_keyword(model_class, config)
            _check_positions(config, graphs, n_latent)
        elif str(model.get("_target_")).startswith("mlbench."):
            raise UserError("bptt needs a transformers model. Use model=symbol or model=hf.")
        _skip_idle_window(n_latent, window)

    def output(self) -> Tensor:
        """The loss with dropout off, which a precision changes and a window does not."""
        self.model.eval()
        with torch.no_grad(), self.precision.autocast():
            loss = self.model(**self.batch)
        self.model.train()
        return loss.cpu()

    def examine(self) -> dict[str, Any]:
        """The loss, and the cosine between this gradient and full BPTT's, with dropout off.

        Full BPTT's gradient is computed here, since the baseline may be any point at all.
        """
        loss = self.output().item()
        if not math.isfinite(loss):
            reason = "the loss is not finite"
            return _unknown("loss", reason) | _unknown("grad_cosine", reason)
        cosine = 1.0
        if self.model.window is not None:
            full = Coconut(self.model.base, self.model.latent_id)
            self.model.eval()
            cosine = _cosine(self._gradient(self.model), self._gradient(full))
            self.model.train()
        if math.isnan(cosine):
            return {"loss": loss} | _unknown("grad_cosine", "a gradient is zero or not finite")
        return {"loss": loss, "grad_cosine": cosine}

    def _gradient(self, model: Coconut) -> dict[str, Tensor]:
        """The gradient up to a positive factor, on the CPU.

        It is summed over slices of the batch, because full BPTT may not fit where a window does.
        """
        model.zero_grad()
        batch_size = self.counts["samples"]
        rows = max(4, math.ceil(batch_size / 8))
        scale = self.scaler.get_scale()
        while True:
            for start in range(0, batch_size, rows):
                part = {name: tensor[start : start + rows] for name, tensor in self.batch.items()}
                with self.precision.autocast():
                    loss = model(**part)
                (loss * (scale * len(part["labels"]) / batch_size)).backward()
            gradient = {n: p.grad.cpu() for n, p in model.named_parameters() if p.grad is not None}
            model.zero_grad()
            if scale <= 1 or all(tensor.isfinite().all() for tensor in gradient.values()):
                return gradient
            scale /= 16  # fp16 overflowed: back off, as a scaler does in training


def _cosine(a: dict[str, Tensor], b: dict[str, Tensor]) -> float:
    """Between two gradients as whole vectors. A parameter that one lacks counts as zero there."""

    def dot(x: dict[str, Tensor], y: dict[str, Tensor]) -> float:
        return math.fsum((x[n].float() * y[n].float()).sum().item() for n in x.keys() & y.keys())

    norms = math.sqrt(dot(a, a) * dot(b, b))
    return min(dot(a, b) / norms, 1.0) if 0 < norms < math.inf else math.nan


def _unknown(name: str, reason: str) -> dict[str, Any]:
    return {name: None, f"{name}_reason": reason}


def _skip_idle_window(n_latent: int, window: int | None) -> None:
    if window is not None and window >= n_latent:
        raise Skip(f"a window of {window} covers all {n_latent} latent steps: same as full BPTT")


def _check_positions(config: PreTrainedConfig, graphs: list[Graph], n_latent: int) -> None:
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    prompt = max(graph.prompt_length for graph in graphs)
    if limit is not None and prompt + n_latent > limit:
        fix = f"sweep.n_latent={limit - prompt} or less" if prompt <= limit else "smaller graphs"
        raise UserError(
            f"A prompt of {prompt} tokens and {n_latent} latent steps exceed the model's {limit} "
            f"positions. Use {fix}, or a model with more positions."
        )


def _path(data: str) -> Path:
    return Path(str(data)).expanduser().absolute()


@lru_cache
def _check_whole_file(path: Path) -> None:
    """Once per sweep. Workers read only their batch."""
    for _ in read_graphs(path):
        pass


def _first_graphs(data: str | None, count: int) -> list[Graph]:
    if data is None:
        # A generator of its own, so that every model gets the same graphs from one seed.
        rng = random.Random(torch.initial_seed())
        return [star(STAR_LENGTH, rng) for _ in range(count)]
    graphs = list(islice(read_graphs(_path(data)), count))
    if len(graphs) < count:
        fix = f"sweep.batch_size={len(graphs)} or less, or a" if graphs else "a"
        raise UserError(
            f"{data} has too few graphs ({len(graphs)}) for a batch of {count}. "
            f"Use {fix} file with more."
        )
    return graphs


def _describe(data: str | None, graphs: list[Graph]) -> list[str]:
    source = f"generated 2-arm stars of length {STAR_LENGTH}" if data is None else _path(data).name
    fewest, most = min(len(g.edges) for g in graphs), max(len(g.edges) for g in graphs)
    notes = [source, f"{most if fewest == most else f'{fewest} to {most}'} edges per graph"]
    if any(graph.derived for graph in graphs):
        notes.append("no neighbor_k: each answer is the lowest node on a shortest path")
    return notes
