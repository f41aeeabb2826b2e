"""Changing a model as the script first calls it: its layout, checkpoints and compilation."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mlbench.agent.changes.sites import as_expression
from mlbench.agent.changes.work import Work
from mlbench.core.changes import CHANNELS_LAST, CHECKPOINTING, COMPILE, CUDNN_BENCHMARK
from mlbench.worker import torch_private

_IMAGE_LAYERS = (nn.Conv2d, nn.ConvTranspose2d)
_CONVOLUTIONS = (*_IMAGE_LAYERS, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d)


class Models:
    def __init__(self, work: Work) -> None:
        self._work = work
        # By id, since a module may compare by value.
        self._seen: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.recomputes = False  # a module was called within a backward pass

    @property
    def seen(self) -> list[nn.Module]:
        return list(self._seen.values())

    def layers(self, *kinds: type) -> list[Any]:
        return [one for model in self.seen for one in model.modules() if isinstance(one, kinds)]

    def uses_cudnn(self) -> bool:
        return bool(self.layers(*_CONVOLUTIONS, nn.RNNBase))

    def note_call(self, model: nn.Module) -> None:
        if id(model) in self._seen or not any(True for _ in model.parameters()):
            return
        self._seen[id(model)] = model
        work, left = self._work, self._work.left
        if left.get(CHANNELS_LAST) and _is_channels_last(model) is False:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            work.add_lines(CHANNELS_LAST, ["{}.to(memory_format=torch.channels_last)"], model)
        benchmarks = left.get(CUDNN_BENCHMARK)
        if benchmarks not in (None, torch.backends.cudnn.benchmark):
            torch.backends.cudnn.benchmark = benchmarks
            work.add_lines(CUDNN_BENCHMARK, [f"torch.backends.cudnn.benchmark = {benchmarks}"])
        if left.get(CHECKPOINTING) and any(p.requires_grad for p in model.parameters()):
            self._add_checkpoints(model)
        if left.get(COMPILE) and not any(map(torch_private.is_compiled, model.modules())):
            self._compile(model, left[COMPILE])

    def ran_with(self) -> dict[str, Any]:
        work, changed = self._work, self._work.editor.changed
        ran: dict[str, Any] = {COMPILE: torch_private.compiled_graphs() > 0}
        ran[CHECKPOINTING] = self.recomputes or (CHECKPOINTING in changed and ran[COMPILE])
        if self.layers(*_IMAGE_LAYERS):
            ran[CHANNELS_LAST] = CHANNELS_LAST in changed or any(map(_is_channels_last, self.seen))
        if work.device == "cuda" and self.layers(*_CONVOLUTIONS):
            ran[CUDNN_BENCHMARK] = torch.backends.cudnn.benchmark
        return ran

    def _add_checkpoints(self, model: Any) -> None:
        if hasattr(model, "gradient_checkpointing_enable"):  # which also turns its cache off
            if not model.is_gradient_checkpointing:
                model.gradient_checkpointing_enable()
                self._work.add_lines(CHECKPOINTING, ["{}.gradient_checkpointing_enable()"], model)
            return
        for path, blocks in _repeated_blocks(model, "{}"):
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            lines = [
                "from functools import partial",
                "from torch.utils.checkpoint import checkpoint",
                f"for block in {path}:",
                "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
            ]
            self._work.add_lines(CHECKPOINTING, lines, model)

    def _compile(self, model: nn.Module, value: bool | str) -> None:
        options: dict[str, Any] = {} if value is True else {"mode": value}
        mode = [f'mode="{value}"'] * bool(options)
        if type(model).forward.__module__.startswith("torch."):  # which `compile` passes over
            model.forward = torch.compile(model.forward, **options)
            line = f"{{0}}.forward = torch.compile({', '.join(['{0}.forward', *mode])})"
        else:
            model.compile(**options)
            line = f"{{}}.compile({''.join(mode)})"
        self._work.add_lines(COMPILE, [line], model)


def _is_channels_last(model: nn.Module) -> bool | None:
    weights = [layer.weight for layer in model.modules() if isinstance(layer, _IMAGE_LAYERS)]
    return any(not weight.is_contiguous() for weight in weights) if weights else None


def _repeated_blocks(module: nn.Module, path: str) -> Iterator[tuple[str, list[nn.Module]]]:
    """The outermost runs of one class of several layers, each with an expression for it."""
    children = list(module.children()) if isinstance(module, nn.ModuleList | nn.Sequential) else []
    kinds = [type(child) if any(True for _ in child.children()) else None for child in children]
    for start, kind in enumerate(kinds):
        end = next((at for at in range(start, len(kinds)) if kinds[at] is not kind), len(kinds))
        if kind not in (None, nn.ModuleList, nn.ModuleDict) and end - start > 1:
            part = "" if end - start == len(kinds) else f"[{start}:{end}]"
            yield as_expression(path) + part, children[start:end]
            return
    for name, child in module.named_children():
        yield from _repeated_blocks(child, f"{path}.{name}")
