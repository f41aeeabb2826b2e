"""Muon as it is used: torch's Muon on the hidden matrices, and AdamW on everything else."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mlbench.core.errors import Skip


class MuonWithAdamW(torch.optim.Optimizer):
    """Both optimizers as one, so that the time, the state and a skipped step are those of both."""

    takes_module = True  # asks the factory for the module, not just its parameters

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor],
        lr: float = 5e-4,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
    ) -> None:
        if type(ns_steps) is not int or not 1 <= ns_steps < 100:
            raise ValueError(f"ns_steps must be a whole number from 1 to 99, not {ns_steps!r}")
        self._saw_module = isinstance(params, nn.Module)
        outer: set[Tensor] = set()
        if isinstance(params, nn.Module):
            outer = _embeddings_and_head(params)
            params = params.parameters()
        hidden: list[Tensor] = []
        rest: list[Tensor] = []
        for param in params:
            if param.requires_grad:
                (hidden if param.ndim == 2 and param not in outer else rest).append(param)
        if not hidden:
            raise Skip("Muon updates hidden 2-D matrices, and this model trains none.")

        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(
                hidden,
                lr=lr,
                weight_decay=weight_decay,
                momentum=momentum,
                nesterov=nesterov,
                ns_steps=ns_steps,
                adjust_lr_fn="match_rms_adamw",
            )
        ]
        if rest:
            self._parts.append(torch.optim.AdamW(rest, lr, betas, weight_decay=weight_decay))
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for part, group in zip(self._parts, self.param_groups, strict=True):
            # Handed over at each step, because load_state_dict replaces both.
            part.param_groups, part.state = [group], self.state
            part.step()
        return loss

    def warnings(self) -> list[str]:
        if self._saw_module:
            return []
        return [
            "Muon was given bare parameters, so it also updates any embedding and the output "
            "head. Call optimizer(model) to leave those to AdamW."
        ]


def _embeddings_and_head(model: nn.Module) -> set[Tensor]:
    """The head is the one that the model names, as in transformers, or else its last Linear."""
    layers = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    heads = [m for m in model.modules() if isinstance(m, nn.Linear)] if head is None else [head]
    return {param for layer in (*layers, *heads[-1:]) for param in layer.parameters()}
