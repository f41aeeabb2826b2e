"""The training step that workloads share. A workload subclasses it, and supplies a loss."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlbench.core.contract import ColumnStyle
from mlbench.core.errors import Skip, UserError
from mlbench.core.phases import phase
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision
from mlbench.worker.torch_private import foreach_div_
from mlbench.workloads.batches import samples_in, split, tensors_in
from mlbench.workloads.parallel import Alone, Replicated, is_in_group, rank_count

LOSS_STEP = 3  # every worker runs at least this many steps

_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compiled(function: Callable[..., Any], compile: bool | str) -> Callable[..., Any]:
    """Apply the `compile` setting to a module or function, which must not call `phase`."""
    if not compile:
        return function
    # Static shapes: uneven micro-batches get a graph each, not one slower general graph.
    return torch.compile(function, mode=None if compile is True else compile, dynamic=False)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, so that outputs can be compared. Each part's mode comes back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def ranks_for(parallel: str, device: torch.device) -> Alone:
    if rank_count() == 1:
        return Alone()
    if parallel == "fsdp":
        # Imported late: FSDP takes a second to import, and some builds of torch lack it.
        from mlbench.workloads.fsdp import Sharded

        return Sharded(device)
    return Replicated(device)


class TrainingStep:
    """Forward and loss under autocast, scaled backward, clipping and the update.

    `model` and `batch` are already cast and on the device. `loss(micro_batch)` is a mean over
    `terms(micro_batch)` terms, by which micro-batches are weighted; `terms=None` means that it is
    a sum. `logits(micro_batch)`, with classes last, lets Sophia-G sample its labels.
    `compile` is the setting with which the loss was compiled. With several `ranks`, each has a
    batch of its own, and the update is that of one process on all their batches joined.

    Nothing in `step` waits for the device, apart from the loss scaler's own overflow check.
    """

    column_styles: ClassVar = {
        "loss_step": ColumnStyle(shown=False),
        "skipped_steps": ColumnStyle(shown=False),
    }

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        loss: Callable[[Any], Tensor],
        *,
        precision: Precision,
        optimizer: OptimizerFactory,
        accumulate: int = 1,
        clip_norm: float | None = 1.0,
        terms: Callable[[Any], float] | None = samples_in,
        logits: Callable[[Any], Tensor] | None = None,
        compile: bool | str = False,
        ranks: Alone | None = None,
    ) -> None:
        self.ranks = ranks = ranks or Alone()
        precision.skip_if_untrainable(p for p in model.parameters() if p.requires_grad)
        if ranks.count > 1 and compile in _CUDA_GRAPH_MODES:
            raise Skip("mlbench does not run CUDA graphs on several ranks. Use compile=true.")
        ranks.share(model)
        self._params = [param for param in model.parameters() if param.requires_grad]
        self.model = model
        self.precision = precision
        self.optimizer: Any = optimizer(model)
        ranks.check(self.optimizer)
        self.scaler = precision.scaler()
        if self.scaler.is_enabled():
            skip_if_overflow_is_ignored(self.optimizer, self._params[0].device)
        self.notes = [f"loss is that of step {LOSS_STEP}"]
        if is_in_group():
            self.notes.append("loss is over all ranks' batches, and state_mib is one rank's")
        self._hessian_every = getattr(self.optimizer, "hessian_every", None)
        if self._hessian_every and logits is None:
            raise Skip("Sophia-G samples class labels from the model, and this loss has none.")
        self._loss, self._logits, self._clip_norm = loss, logits, clip_norm

        self._micro_batches = split(batch, accumulate)
        # A CUDA graph's next replay overwrites the gradients that its last one returned.
        self._keeps_gradients = accumulate > 1 and compile in _CUDA_GRAPH_MODES
        self._weights = [1.0] * accumulate
        if terms is not None and accumulate > 1:
            counts = [float(terms(micro_batch)) for micro_batch in self._micro_batches]
            self._weights = [count / sum(counts) for count in counts]
        # The ranks' gradients are averaged, which is right only for means over equal batches.
        self._rank_weight = float(ranks.count)
        if ranks.count > 1 and terms is not None:
            self._rank_weight *= _share(ranks, sum(map(terms, self._micro_batches)))
        self._sample_share = 1.0
        if ranks.count > 1 and self._hessian_every:
            self._sample_share = _share(ranks, sum(map(samples_in, self._micro_batches)))
        self._labels: int | None = None

        self._steps = 0
        self._losses: dict[str, Tensor] = {}
        self._one = torch.ones((), device=self._params[0].device)
        self._skipped = torch.zeros_like(self._one)
        self._first_checksums = self._checksums()

    def step(self) -> None:
        self._clear_gradients()
        total = None
        pairs = zip(self._micro_batches, self._weights, strict=True)
        # A weight of 0 is nothing but padding, whose mean is 0/0.
        parts = [(part, weight * self._rank_weight) for part, weight in pairs if weight]
        for number, (micro_batch, weight) in enumerate(parts, 1):
            with self.ranks.micro_batch(is_last=number == len(parts)):
                with phase("forward"), self.precision.autocast():
                    loss = _scalar(self.ranks.run(self._loss, micro_batch)).float() * weight
                    total = loss.detach() if total is None else total + loss.detach()
                with phase("backward"):
                    self._backward(loss)
        with phase("optimizer"), self.ranks.updating():
            self._update()
        if self._hessian_every and self._steps % self._hessian_every == 0:
            with phase("hessian", every=self._hessian_every):
                self._refresh_hessian()
        self.ranks.end_step()
        self._steps += 1
        assert total is not None
        self._losses["last"] = total
        if self._steps == LOSS_STEP:
            self._losses["reported"] = self.ranks.mean(total)

    def facts(self) -> dict[str, Any]:
        self.ranks.verify()
        skipped = int(self._skipped)
        facts: dict[str, Any] = {"loss": None, "loss_step": LOSS_STEP, "skipped_steps": skipped}
        if "reported" not in self._losses:
            facts["loss_reason"] = f"fewer than {LOSS_STEP} steps ran"
        elif math.isfinite(loss := float(self._losses["reported"])):
            facts["loss"] = loss
        else:
            facts["loss_reason"] = f"the loss was {loss}"

        if skipped == self._steps:  # an optimizer makes its state at its first update
            for name in ("state_mib", "state_multiple"):
                facts |= {name: None, f"{name}_reason": "the optimizer never updated"}
        else:
            own_part = self.ranks.own_part
            state = sum(_bytes_of(own_part(t)) for t in set(tensors_in(self.optimizer.state)))
            multiple = state / (4 * max(1, sum(own_part(p).numel() for p in self._params)))
            # Three digits: step counters would turn AdamW's 2 into 2.00001.
            facts |= {"state_mib": state / 2**20, "state_multiple": float(f"{multiple:.3g}")}
        return facts

    def warnings(self) -> list[str]:
        found = list(self.ranks.warnings)
        if skipped := int(self._skipped):
            found.append(
                f"The loss scaler skipped {skipped} of {self._steps} updates after an overflow. A "
                "skipped update is cheaper than a real one, and leaves the loss behind. Try "
                f"precision=bf16, or measure.warmup={skipped + 10} to time after the scale settles."
            )
        for loss in map(float, self._losses.values()):
            if not math.isfinite(loss):
                found.append(
                    f"The loss became {loss} within {self._steps} steps, so these are not the "
                    "times of healthy training. Try a lower optimizer.lr, or precision=fp32."
                )
                break
        if self._steps and all(map(torch.equal, self._checksums(), self._first_checksums)):
            found.append(
                f"No parameter moved in {self._steps} steps, so the optimizer's time may not be "
                "that of an update. Try a higher optimizer.lr, or precision=fp32."
            )
        return found

    def _clear_gradients(self) -> None:
        if self._keeps_gradients:
            self.optimizer.zero_grad(set_to_none=False)
        else:
            self.optimizer.zero_grad()

    def _backward(self, loss: Tensor) -> None:
        without = [p for p in self._params if p.grad is None] if self._keeps_gradients else []
        self.scaler.scale(loss).backward()
        for param in without:  # once, out of the graph's memory. An unused parameter stays None
            if param.grad is not None:
                param.grad = param.grad.clone()

    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        self._clip()
        try:
            self.scaler.step(self.optimizer)
        except RuntimeError as error:
            if "sparse" not in str(error).lower() or not self._with_sparse_gradients():
                raise
            raise Skip(
                "This optimizer cannot take sparse gradients. Use optimizer=sgd with "
                "optimizer.weight_decay=0, or build the embedding with sparse=False."
            ) from error
        if self.scaler.is_enabled():
            # The scale backs off exactly when a step is skipped, by the scaler or a fused kernel.
            backed_off = self.scaler.scale(self._one) * self.scaler.get_backoff_factor()
            self.scaler.update()
            self._skipped += self.scaler.scale(self._one) <= backed_off

    def _clip(self) -> None:
        if self._clip_norm is None:
            return
        sparse = self._with_sparse_gradients()
        if not sparse:
            nn.utils.clip_grad_norm_(self._params, self._clip_norm)
            return
        for param in sparse:  # a row that was looked up twice has two entries until then
            assert param.grad is not None
            param.grad = param.grad.coalesce()
        grads = [param.grad for param in self._params if param.grad is not None]
        values = [grad.values() if grad.is_sparse else grad for grad in grads]
        scale = (self._clip_norm / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
        for tensor in values:
            tensor.mul_(scale)

    def _with_sparse_gradients(self) -> list[nn.Parameter]:
        return [param for param in self._params if param.grad is not None and param.grad.is_sparse]

    def _refresh_hessian(self) -> None:
        """Hand Sophia-G the gradient of the mean loss on labels drawn from the model itself."""
        self._clear_gradients()
        samples = sum(map(samples_in, self._micro_batches))
        labels, weight = 0, self.ranks.count * self._sample_share
        for number, micro_batch in enumerate(self._micro_batches, 1):
            with self.ranks.micro_batch(is_last=number == len(self._micro_batches)):
                with self.precision.autocast():
                    loss, count = self.ranks.run(self._sampled_loss, micro_batch)
                self._backward(loss * (weight * samples_in(micro_batch) / samples))
            labels += count
        if self._labels is None:  # once, since it waits for the device
            self._labels = int(self.ranks.total(labels))
        if self.scaler.is_enabled():
            # By hand: the scaler unscales once for each update, and this is not an update.
            grads = [param.grad for param in self._params if param.grad is not None]
            grads = [self.ranks.own_part(grad) for grad in grads]
            foreach_div_(grads, self.scaler.scale(self._one))
            self._clip()
            for grad in grads:  # one overflow would otherwise stay in the curvature for good
                grad.nan_to_num_(0.0, 0.0, 0.0)
        else:
            self._clip()
        with self.ranks.updating():
            self.optimizer.update_hessian(self._labels)
        self._clear_gradients()

    def _sampled_loss(self, micro_batch: Any) -> tuple[Tensor, int]:
        assert self._logits is not None
        logits = self._logits(micro_batch).flatten(0, -2).float()
        # A model that has diverged gets a warning, not a crash in the sampler.
        labels = torch.multinomial(logits.detach().softmax(-1).nan_to_num_(1.0), 1).squeeze(1)
        return nn.functional.cross_entropy(logits, labels), len(labels)

    def _checksums(self) -> list[Tensor]:
        """Each parameter's bits, summed as integers: sees a one-bit change, and keeps no copy."""
        parts = map(self.ranks.own_part, self._params)
        bits = [p.detach().reshape(-1).view(_INTEGERS[min(p.itemsize, 8)]) for p in parts]
        return [tensor.sum(dtype=tensor.dtype) for tensor in bits]


def skip_if_overflow_is_ignored(optimizer: Any, device: torch.device) -> None:
    """The loss scaler leaves it to a fused optimizer to skip an update that has overflowed."""
    if device.type != "mps" or torch.__version__ >= "2.13":
        return
    if any(group.get("fused") for group in optimizer.param_groups):
        raise Skip(
            "Before torch 2.13, a fused optimizer on MPS applies gradients that have overflowed. "
            "Use optimizer.fused=false or precision=bf16."
        )


def _share(ranks: Alone, amount: float) -> float:
    return amount / ranks.total(amount)


def _bytes_of(tensor: Tensor) -> int:
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return merged.values().nbytes + merged.indices().nbytes
    return tensor.nbytes


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(f"The loss must be a tensor of one number, not {found}. Return its mean.")
    if not loss.requires_grad:
        raise UserError("The loss depends on no trainable parameter. Do not detach the output.")
    return loss
