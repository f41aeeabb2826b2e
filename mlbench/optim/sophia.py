"""Sophia-G (Liu et al., arXiv:2305.14342): momentum over a sampled curvature, clipped."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mlbench.worker import torch_private


class SophiaG(torch.optim.Optimizer):
    """θ ← θ (1 − lr decay) − lr clip(m ÷ (rho B h), ±1), with B the labels behind h.

    The training loop calls `update_hessian` every `hessian_every` steps. Until it does, h is zero
    and this is signed momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        hessian_every: int = 10,
        foreach: bool | None = None,
    ) -> None:
        if min(lr, rho, weight_decay) < 0:
            raise ValueError("lr, rho and weight_decay must not be negative")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        if type(hessian_every) is not int or hessian_every < 1:
            raise ValueError(f"hessian_every must be a whole number from 1, not {hessian_every!r}")
        defaults = {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"foreach": foreach, "labels": 0})
        self.hessian_every = hessian_every

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group, params, grads, momenta, curvatures in self._batches():
            torch_private.foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
            torch_private.foreach_lerp_(momenta, grads, 1 - group["betas"][0])
            # One scratch tensor serves as the divisor, the ratio and the update.
            updates = torch_private.foreach_mul(curvatures, group["rho"] * group["labels"])
            torch_private.foreach_add_(updates, 1e-15)
            torch_private.foreach_reciprocal_(updates)
            torch_private.foreach_mul_(updates, momenta)
            torch_private.foreach_clamp_min_(updates, -1.0)
            torch_private.foreach_clamp_max_(updates, 1.0)
            torch_private.foreach_add_(params, updates, alpha=-group["lr"])
        return loss

    @torch.no_grad()
    def update_hessian(self, labels: int) -> None:
        """Take in the present gradients: those of the mean loss on `labels` sampled labels."""
        for group, _, grads, _, curvatures in self._batches():
            beta = group["betas"][1]
            group["labels"] = labels
            torch_private.foreach_mul_(curvatures, beta)
            torch_private.foreach_addcmul_(curvatures, grads, grads, value=1 - beta)

    def warnings(self) -> list[str]:
        if self.state and not any(group["labels"] for group in self.param_groups):
            return [
                "Sophia-G stepped but its curvature was never refreshed, so this is the cost of "
                "signed momentum. Call optimizer.update_hessian(labels) every "
                f"{self.hessian_every} steps, or use mlbench.training."
            ]
        return []

    def _batches(
        self,
    ) -> Iterator[tuple[dict[str, Any], list[Tensor], list[Tensor], list[Tensor], list[Tensor]]]:
        """Tensors to update together: as in torch, all of them on CUDA and one by one elsewhere."""
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if not params:
                continue
            for param in params:
                if not self.state[param]:
                    self.state[param]["momentum"] = torch.zeros_like(param)
                    self.state[param]["hessian"] = torch.zeros_like(param)
            together = params[0].is_cuda if group["foreach"] is None else group["foreach"]
            for batch in [params] if together else [[param] for param in params]:
                yield (
                    group,
                    batch,
                    [param.grad for param in batch],
                    [self.state[param]["momentum"] for param in batch],
                    [self.state[param]["hessian"] for param in batch],
                )
