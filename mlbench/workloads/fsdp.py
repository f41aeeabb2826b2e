"""`parallel=fsdp`: each rank holds a share of every weight, and gathers one layer at a time."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from mlbench.core.errors import Skip, UserError
from mlbench.worker.torch_private import is_view, storage_holders, tree_leaves, tree_map_only
from mlbench.workloads.parallel import Caller, Ranks

T = TypeVar("T")

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# These update each number by itself, so a shard's update is that part of the whole one.
_ELEMENTWISE = {"SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Lion", "SophiaG"}
_USE_DDP = "Use parallel=ddp."
_OUTSIDE_ITS_LAYER = (
    "A layer's weights are used outside that layer's own call, where FSDP holds only a share of "
    f"them. {_USE_DDP}"
)
_DIVERGED = f"The ranks ran different layers, as routing does, and FSDP needs the same. {_USE_DDP}"

_GLOO_PATIENCE_S = 0.1


class Sharded(Ranks):
    """Every micro-batch reduces its gradients: to put that off, a rank would hold them whole."""

    def place(self, model: nn.Module, device: torch.device) -> None:
        """Nothing: `fully_shard` moves one layer at a time, so the whole need not fit."""

    def share(self, model: nn.Module) -> None:
        _refuse_unshardable(model)
        super().share(model)
        for param in model.parameters():
            if param.requires_grad:
                param.register_hook(_refuse_replaced_weight)
        mesh = init_device_mesh(self.device.type, (self.count,))
        self._root: Any = Caller(model)
        self._steps = self._path = 0
        units = [*layers_of(model), self._root]
        for number, unit in enumerate(units):
            unit.register_forward_hook(_without_views)
            sharded: Any = fully_shard(unit, mesh=mesh)
            if self.device.type == "cpu":
                sharded.set_custom_all_gather(_AllGather())
                sharded.set_custom_reduce_scatter(_ReduceScatter())
            unit.register_forward_pre_hook(partial(self._note_call, number), prepend=True)
        self._params = list(model.parameters())

    def check(self, optimizer: Any) -> None:
        if (name := type(optimizer).__name__) not in _ELEMENTWISE:
            raise Skip(
                f"{name} may need whole matrices, and FSDP gives each rank some of their rows. "
                "Use parallel=ddp, or an optimizer such as adamw."
            )

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        yield
        self._note(*(param.grad is None for param in self._params))

    def run(self, function: Callable[[Any], T], batch: Any) -> T:
        return self._call(partial(function, batch))

    def evaluate(self, function: Callable[[], Tensor]) -> Tensor:
        with torch.no_grad():
            result = super().evaluate(partial(self._call, function))
        self._root.reshard()  # it waits, gathered, for a backward pass
        return result

    @contextmanager
    def updating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not re.search("dtensor|sharding strategy", str(error), re.IGNORECASE):
                raise
            raise Skip(
                f"torch {torch.__version__} cannot run one of this optimizer's operations on "
                "shards. Try ++optimizer.foreach=false, or parallel=ddp."
            ) from error

    def end_step(self) -> None:
        self._steps += 1

    def verify(self) -> None:
        if not self.agree((self._path,)):
            raise Skip(_DIVERGED)

    def own_part(self, tensor: Tensor) -> Tensor:
        part = tensor.detach()
        return part.to_local() if isinstance(part, DTensor) else part

    def _call(self, function: Callable[[], T]) -> T:
        try:
            result = self._root(function)
        except Exception as error:
            if "DTensor" in str(error):
                raise Skip(_OUTSIDE_ITS_LAYER) from error
            if "is being modified inplace" in str(error):
                raise Skip(f"A layer changes its input in place. {_USE_DDP}") from error
            raise
        if any(isinstance(leaf, DTensor) for leaf in tree_leaves(result)):
            raise Skip(_OUTSIDE_ITS_LAYER)
        self._note(-1)
        return result

    @torch.compiler.disable
    def _note_call(self, number: int, *_: object) -> None:
        self._note(number)

    def _note(self, *numbers: int) -> None:
        """Ranks in different layers would swap the wrong shards, or wait for each other forever.

        Comparing them waits for the device, so only the first step does it as it goes.
        """
        self._path = hash((self._path, *numbers))
        if not self._steps:
            self.verify()


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The modules that are gathered one by one. What is left stays gathered through a pass.

    They are the members of lists such as `nn.ModuleList`, unless one shares a weight with the
    rest of the model. A module that bypasses its members' calls names others in `fsdp_layers`.
    """
    uses, size = _uses(model), _size(model)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        if hasattr(parent, "fsdp_layers"):
            yield from parent.fsdp_layers()  # type: ignore[operator]
            return
        for child in parent.children():
            inner = list(within(child))
            is_member = isinstance(parent, _CONTAINERS) and _has_forward(child)
            is_untied = all(uses[param] == count for param, count in _uses(child).items())
            is_most = inner and 2 * _size(child) > size
            yield from (
                [child] if is_member and is_untied and _size(child) and not is_most else inner
            )

    return list(dict.fromkeys(within(model)))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(param for _, param in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _refuse_unshardable(model: nn.Module) -> None:
    if any(isinstance(part, FSDPModule) for part in model.modules()):
        raise UserError("mlbench shards the module for several ranks. Return the bare module.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise Skip(f"FSDP cannot shard a TorchScript module. {_USE_DDP}")
    for name, param in model.named_parameters():
        if not param.ndim or not param.is_contiguous():
            what = "is not contiguous" if param.ndim else "has no axis"
            raise Skip(f"FSDP cannot shard {name}, which {what}. {_USE_DDP}")
    if len({param.dtype for param in model.parameters() if param.requires_grad}) > 1:
        raise Skip("FSDP trains weights of one dtype. Use precision=fp32, or parallel=ddp.")


def _refuse_replaced_weight(_: Tensor) -> None:
    raise Skip(
        "The loss uses a weight that it kept from the build, and FSDP has replaced that with "
        f"shards. {_USE_DDP}"
    )


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A later change in place to a view would drop FSDP's hook on it, and spoil the gradients."""

    def is_at_risk(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and is_view(leaf)

    if not any(map(is_at_risk, tree_leaves(output))):
        return output
    return tree_map_only(Tensor, lambda t: t.clone() if is_at_risk(t) else t, output)


class _GlooCollective:
    """FSDP's two collectives on a CPU, written so that gradients and peak memory come out right.

    gloo's own reduce-scatter has summed where it was asked to average (pytorch#162338). And gloo's
    threads may be the last to hold a buffer, whose release the CPU's memory watch then misses.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_GlooCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        for rank, part in enumerate(parts):
            _run_on(part, partial(dist.broadcast, group=group, group_src=rank))


class _ReduceScatter(_GlooCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **_: Any
    ) -> None:
        _run_on(input_tensor, partial(dist.all_reduce, group=group))
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


def _run_on(tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
    """Return once gloo's thread has let go of the tensor, which is just after it has finished."""
    holders = storage_holders(tensor)
    collective(tensor.detach())
    deadline = time.monotonic() + _GLOO_PATIENCE_S
    while storage_holders(tensor) > holders and time.monotonic() < deadline:
        time.sleep(0)
