"""The one-line route: a function that returns a module and a batch becomes a workload."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from mlbench.core.contract import refuse_lazy
from mlbench.core.errors import Skip, UserError
from mlbench.core.phases import phase
from mlbench.worker.drift import numbers_in
from mlbench.worker.precision import Precision
from mlbench.workloads.batches import (
    Samples,
    find_samples,
    fingerprint,
    map_tensors,
    samples_in,
    tensors_in,
)
from mlbench.workloads.parallel import seed_this_rank
from mlbench.workloads.training_step import TrainingStep, compiled, evaluating, ranks_for

_REQUIRED = inspect.Parameter.empty
_INFERENCE_SETTINGS = {"device": _REQUIRED, "precision": _REQUIRED, "compile": False}
_TRAINING_SETTINGS = _INFERENCE_SETTINGS | {
    "optimizer": _REQUIRED,
    "accumulate": 1,
    "clip_norm": 1.0,
    "parallel": "ddp",
}


def training(build: Callable[..., Any]) -> type:
    """A training workload, from a function of the sweep keys to `(module, batch, loss)`.

    A batch `(inputs, target)` gives `loss(module(inputs), target)`. A tensor or a dict gives
    `loss(module(batch))`. Inputs that are a tuple or a dict are unpacked into the module's call.
    A dict such as `{"samples": 4, "tokens": 17}` may follow the loss, to state a step's work.
    """
    return _workload(_Training, build, _TRAINING_SETTINGS)


def inference(build: Callable[..., Any]) -> type:
    """An inference workload, from a function of the sweep keys to `(module, batch)`.

    The step is `module(batch)`, without gradients. A tuple or a dict is unpacked into the call.
    A dict such as `{"samples": 4, "tokens": 17}` may follow the batch, to state a step's work.
    """
    return _workload(_Inference, build, _INFERENCE_SETTINGS)


def _workload(base: type, build: Callable[..., Any], settings: dict[str, Any]) -> type:
    if isinstance(build, nn.Module) or not callable(build):
        raise UserError(
            f"Expected a function that builds the module and its batch, not a "
            f"{type(build).__name__}. Every worker builds its own, so wrap the lines in a function."
        )
    name = getattr(build, "__name__", type(build).__name__)
    own = inspect.signature(build).parameters
    if "parallel" in own:  # it may be a sweep key of the function's, and then it stays one
        settings = {key: default for key, default in settings.items() if key != "parallel"}
    for parameter in own.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(
                f"{name} takes {parameter}, which no sweep key can name. "
                "Give each key as a plain argument, as in def build(batch_size=8)."
            )
    defaults = settings | {key: p.default for key, p in own.items() if key not in settings}
    defaults |= {key: p.default for key, p in own.items() if p.default is not _REQUIRED}
    keywords = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default)
        for key, default in defaults.items()
    ]
    namespace = {
        "__module__": build.__module__,
        "__qualname__": getattr(build, "__qualname__", name),
        "__doc__": build.__doc__,
        "__signature__": inspect.Signature(keywords),
        "_built_from": staticmethod(build),
        # Any key that the function reads may change a shape or the architecture. The engine
        # compares `model` by its config.
        "task_keys": tuple(key for key in own if key not in (*settings, "model")),
    }
    return type(name, (base,), namespace)


class _BatchFindings:
    """What both workloads say of the user's batch: its samples, and whether the steps change it."""

    model: nn.Module
    precision: Precision

    def _watch(self, inputs: Any, targets: tuple[Any, ...], stated: dict[str, Any] | None) -> None:
        if stated is None:
            samples_in((inputs, targets))  # refuses a batch with no tensor
        self._inputs, self._targets, self._stated = inputs, targets, stated
        self._fingerprint = fingerprint((inputs, targets))

    @property
    def counts(self) -> dict[str, Any]:
        if self._stated is not None:
            return self._stated
        return {"samples": self._samples.count} if self._samples.count else {}

    @cached_property
    def _samples(self) -> Samples:
        def forward() -> None:
            with evaluating(self.model), self.precision.autocast():
                _call(self.model, _copied(self._inputs))

        arguments = _named_arguments(self.model, self._inputs)
        return find_samples(self.model, arguments, self._targets, forward)

    def _batch_facts(self) -> dict[str, Any]:
        if self._stated is not None or self._samples.count:
            return {}
        return {"samples_per_s": None, "samples_per_s_reason": self._samples.why_unknown}

    def _batch_warnings(self) -> list[str]:
        found = []
        if self._batch_facts():
            found.append(
                f"There is no rate of samples, since {self._samples.why_unknown}. "
                "State the count as the function's last value, as in {'samples': 8}."
            )
        if fingerprint((self._inputs, self._targets)) != self._fingerprint:
            found.append(
                "The step changes its batch in place, so later steps ran on other values than "
                "the first, which can change their time. Write x = x / 255 for x /= 255, or "
                "clone the input first."
            )
        return found


class _Training(TrainingStep, _BatchFindings):
    def __init__(self, **keywords: Any) -> None:
        seed_this_rank()  # the weights that it also draws are replaced by the first rank's
        settings, built, stated = _build(type(self), keywords, "module", "batch", "loss")
        module, batch, loss = built
        _check_clip_norm(settings["clip_norm"])
        device, precision = settings["device"], settings["precision"]
        inputs, targets = _inputs_and_targets(batch)
        _check_call(module, inputs)
        _check_loss(loss, targets)
        if isinstance(loss, nn.Module):
            loss.to(device)  # class weights
        precision.cast(module).to(device)
        if not module.training:  # else a part that the user froze with eval() stays so
            module.train()
        target_dtype = None if precision.weights_dtype is None else torch.float32
        batch = (
            _place(inputs, device, precision.weights_dtype),
            _place(targets, device, target_dtype),
        )
        self.model, self.precision = module, precision
        self._watch(*batch, stated)
        if settings["accumulate"] != 1 and self._samples.count and not self._samples.on_first_axis:
            raise Skip(
                "accumulate cuts a batch along its first axis, which is not this batch's samples. "
                "Use accumulate=1."
            )

        ranks = ranks_for(settings["parallel"], device)
        if ranks.count > 1 and stated is None:
            _ = self._samples  # now, since finding them may call the module, which must be whole

        self._forward = compiled(partial(_call, module), settings["compile"])
        reduction = getattr(loss, "reduction", getattr(loss, "keywords", {}).get("reduction"))
        super().__init__(
            module,
            batch,
            compiled(partial(_loss_of, module, loss), settings["compile"]),
            precision=precision,
            optimizer=settings["optimizer"],
            accumulate=settings["accumulate"],
            clip_norm=settings["clip_norm"],
            compile=settings["compile"],
            terms=None if reduction == "sum" else samples_in,
            logits=None if _labels(batch) is None else partial(_class_logits, self._forward),
            ranks=ranks,
        )

    def facts(self) -> dict[str, Any]:
        return super().facts() | self._batch_facts()

    def warnings(self) -> list[str]:
        return super().warnings() + self._batch_warnings()

    def output(self) -> Tensor:
        """The module's first output that is more than one number, or failing that the loss.

        It is put together from micro-batches, because the whole batch may not fit.
        """
        return self.ranks.evaluate(self._joined_output)

    def _joined_output(self) -> Tensor:
        parts = []
        with evaluating(self.model), self.precision.autocast():
            for inputs, _ in self._micro_batches:
                found = [tensor for tensor in tensors_in(self._forward(inputs)) if tensor.ndim]
                if not found:
                    pairs = zip(self._micro_batches, self._weights, strict=True)
                    return torch.stack([self._loss(part).cpu() * w for part, w in pairs]).sum()
                parts.append(found[0].cpu())
        return _widened(torch.cat(parts) if len(parts) > 1 else parts[0])


class _Inference(_BatchFindings):
    latency = True

    def __init__(self, **keywords: Any) -> None:
        settings, (module, batch), stated = _build(type(self), keywords, "module", "batch")
        _check_call(module, batch)
        self.precision = settings["precision"]
        self.model = self.precision.cast(module).to(settings["device"]).eval()
        self.batch = _place(batch, settings["device"], self.precision.weights_dtype)
        self._watch(self.batch, (), stated)
        self._has_stepped = False
        self._forward = compiled(partial(_call, module), settings["compile"])

    def step(self) -> None:
        with phase("forward"):
            result = self._predict()
        if not self._has_stepped:
            refuse_lazy(result, "forward()")
            self._has_stepped = True

    def facts(self) -> dict[str, Any]:
        return self._batch_facts()

    def warnings(self) -> list[str]:
        return self._batch_warnings()

    def output(self) -> dict[str, Tensor]:
        tensors = numbers_in(self._predict())
        return {str(index): _widened(tensor) for index, tensor in enumerate(tensors)}

    def _predict(self) -> Any:
        with torch.no_grad(), self.precision.autocast():
            return self._forward(self.batch)


def _build(
    workload: Any, keywords: dict[str, Any], *parts: str
) -> tuple[dict[str, Any], Any, dict[str, Any] | None]:
    """Every keyword with its default filled in, the function's parts, and any counts after them."""
    try:
        bound = inspect.signature(workload).bind(**keywords)
    except TypeError as error:
        takes = ", ".join(inspect.signature(workload).parameters)
        raise UserError(f"{workload.__name__}: {error}. It takes {takes}.") from error
    bound.apply_defaults()
    own = inspect.signature(workload._built_from).parameters
    built = workload._built_from(**{key: bound.arguments[key] for key in own})
    items = built if isinstance(built, tuple | list) else [built]
    stated = None
    if len(items) == len(parts) + 1 and isinstance(items[-1], Mapping):
        items, stated = items[:-1], dict(items[-1])
    if len(items) != len(parts) or not isinstance(items[0], nn.Module):
        found = ", ".join(type(item).__name__ for item in items)
        raise UserError(
            f"{workload.__name__} returned ({found}). "
            f"Return ({', '.join(parts)}), with an nn.Module first. A dict of counts may follow."
        )
    if any(map(nn.parameter.is_lazy, items[0].parameters())):
        raise UserError(f"The module has lazy layers. Call it once in {workload.__name__}.")
    return dict(bound.arguments), items, stated


def _is_several(value: Any) -> bool:
    """A packed sequence is a tuple too, but is one argument."""
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def _inputs_and_targets(batch: Any) -> tuple[Any, tuple[Any, ...]]:
    """The module's inputs, and the loss's arguments after the output: one target or none."""
    if not _is_several(batch) or len(batch) < 2:
        return batch, ()
    *inputs, target = batch
    return inputs[0] if len(inputs) == 1 else inputs, (target,)


def _arguments(inputs: Any) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), inputs
    return inputs if _is_several(inputs) else (inputs,), {}


def _named_arguments(module: nn.Module, inputs: Any) -> dict[str, Any]:
    args, kwargs = _arguments(inputs)
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # traced functions have no signature
        names = []
    names += map(str, range(len(names), len(args)))
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _copied(batch: Any) -> Any:
    return map_tensors(torch.clone, batch)


def _call(module: nn.Module, inputs: Any) -> Any:
    args, kwargs = _arguments(inputs)
    return module(*args, **kwargs)


def _loss_of(module: nn.Module, loss: Callable[..., Tensor], batch: Any) -> Tensor:
    inputs, targets = batch
    return loss(_widened(_call(module, inputs)), *targets)


def _widened(value: Any) -> Any:
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


def _place(batch: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    def place(tensor: Tensor) -> Tensor:
        # Detached: a graph that made the batch could be walked back through only once.
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    return map_tensors(place, batch)


def _labels(batch: Any) -> Tensor | None:
    """The class labels, if there are any: an integer target, or `labels` as in transformers."""
    inputs, targets = batch
    labels = targets[0] if targets else _arguments(inputs)[1].get("labels")
    return labels if isinstance(labels, Tensor) and labels.dtype is torch.int64 else None


def _class_logits(forward: Callable[[Any], Any], batch: Any) -> Tensor:
    """The logits with classes last. torch's own losses have them on the second axis."""
    output, labels = forward(batch[0]), _labels(batch)
    assert labels is not None
    for tensor in tensors_in(output):
        if tensor.ndim > 1 and tensor.requires_grad:
            for logits in (tensor, tensor.movedim(1, -1)):
                if logits.shape[:-1] == labels.shape:
                    return logits
    raise Skip("Sophia-G samples class labels, and no output has a row of logits for each label.")


def _mismatch(function: Any, *args: Any, **kwargs: Any) -> str | None:
    """Why these arguments do not fit, if Python can tell without a call."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # built-in and traced functions have no signature
        pass
    return None


def _check_call(module: nn.Module, inputs: Any) -> None:
    args, kwargs = _arguments(inputs)
    if problem := _mismatch(module.forward, *args, **kwargs):
        raise UserError(
            f"The batch does not fit {type(module).__name__}.forward: {problem}. Give the inputs "
            "as a tensor, a tuple of its arguments or a dict of its keywords. A target belongs "
            "only in a training batch, as (inputs, target)."
        )


def _check_clip_norm(norm: Any) -> None:
    if norm is not None and not (type(norm) in (int, float) and norm > 0):
        raise UserError(
            f"clip_norm is {norm!r}. Give a number above 0, or null (None) for no clipping."
        )


def _check_loss(loss: Any, targets: tuple[Any, ...]) -> None:
    call = "loss(output, target)" if targets else "loss(output)"
    if isinstance(loss, type) or not callable(loss):
        raise UserError(
            f"The loss must be a function, called as {call}, not a {type(loss).__name__}. "
            "Return one such as F.cross_entropy or nn.MSELoss()."
        )
    if problem := _mismatch(getattr(loss, "forward", loss), None, *targets):
        raise UserError(
            f"The loss cannot be called as {call}: {problem}. "
            "It gets a target only if the batch is (inputs, target)."
        )
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise UserError(
            "The loss has parameters that no optimizer would update. "
            "Move them into the module, or freeze them with loss.requires_grad_(False)."
        )
