"""The `precision` that a constructor receives, and checks that a point really ran in it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mlbench.core.errors import Skip, UserError
from mlbench.worker.devices import live_tensors
from mlbench.worker.torch_private import TorchDispatchMode

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# Under inference_mode, linear, matmul and conv2d arrive whole.
_PRODUCT = re.compile(
    r"(add|b|badd)?b?mm|(add)?mv|linear|matmul|convolution|conv(_transpose)?\dd|lstm|gru"
    r"|mkldnn_rnn_layer|_cudnn_rnn|_?scaled_dot_product\w*|_transformer_encoder_layer_fwd"
    r"|_native_multi_head_attention|_grouped_mm"
)


class Precision:
    """Weights, autocast and loss scaling for one point. `weights=None` leaves them as stored."""

    def __init__(
        self,
        device: torch.device,
        weights: str | None = "fp32",
        autocast: str | None = None,
        tf32: bool = False,  # part of the config, which the worker applies to the whole process
    ) -> None:
        self._device = device
        self.weights_dtype = DTYPES[weights] if weights else None
        self.autocast_dtype = DTYPES[autocast] if autocast else None
        self.called: set[str] = set()  # the methods that the workload has used

    def autocast(self) -> AbstractContextManager[object]:
        """The context for the forward pass and the loss, and for nothing else."""
        self.called.add("autocast")
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(self._device.type, self.autocast_dtype)

    def cast(self, module: ModuleT) -> ModuleT:
        """Convert the module's state in place, and return the module.

        Buffers outside the state dict (RoPE frequencies, statistics) are not weights: they stay.
        """
        self.called.add("cast")
        if self.weights_dtype is not None:
            for tensor in module.state_dict(keep_vars=True).values():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.data = tensor.data.to(self.weights_dtype)
        return module

    def scaler(self) -> torch.amp.GradScaler:
        """A loss scaler for this device, which does nothing unless the precision is `fp16`."""
        self.called.add("scaler")
        return torch.amp.GradScaler(self._device.type, enabled=self.scales_loss)

    @property
    def scales_loss(self) -> bool:
        return self.autocast_dtype is torch.float16 and self.weights_dtype is torch.float32

    def skip_if_untrainable(self, trained: Iterable[torch.Tensor] = ()) -> None:
        """Skip the point if it trains fp16 weights, by this precision or as they were stored."""
        if torch.float16 in {self.weights_dtype, *(tensor.dtype for tensor in trained)}:
            raise Skip("An optimizer's small updates vanish in fp16 weights. Use precision=fp16.")


@contextmanager
def enforce(precision: Precision) -> Iterator[None]:
    """Refuse to report fp32 times under another precision's name."""

    def before_update(*_: object) -> None:
        precision.skip_if_untrainable()
        if precision.scales_loss and precision.called & {"autocast", "scaler"} == {"autocast"}:
            raise UserError(
                "The class trains in fp16 without precision.scaler(), so small gradients vanish. "
                "Scale the loss with it, or use precision=bf16."
            )

    with register_optimizer_step_pre_hook(before_update):
        yield
    _refuse_unused(precision)
    _refuse_uncast_weights(precision)


def _refuse_unused(precision: Precision) -> None:
    if precision.weights_dtype in (torch.float16, torch.bfloat16):
        needed, fix = "cast", "Pass the module through it"
    elif precision.autocast_dtype is not None:
        needed, fix = "autocast", "Run the forward pass and the loss inside it"
    else:
        return
    if needed not in precision.called:
        raise UserError(
            f"The class never called precision.{needed}(), which this precision needs. {fix}."
        )


def _refuse_uncast_weights(precision: Precision) -> None:
    """A class that does not use `precision` at all gets a warning from `ProductWatch` instead."""
    if precision.weights_dtype is None or not precision.called or "cast" in precision.called:
        return
    weights = [tensor for tensor in live_tensors() if isinstance(tensor, torch.nn.Parameter)]
    found = {tensor.dtype for tensor in weights if tensor.is_floating_point()}
    if found and precision.weights_dtype not in found:
        raise UserError(
            f"The weights are in {_names(found)}, where this precision has "
            f"{_names({precision.weights_dtype})}. Pass the module through precision.cast(), "
            "or use precision=stored to measure them as they are."
        )


class ProductWatch(TorchDispatchMode):
    """Notes the dtypes of matrix products and convolutions, apart from an optimizer's own."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: set[torch.dtype] = set()
        self._in_optimizer = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        def before_update(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # A closure runs the model inside the update.
            self._in_optimizer = not any(map(callable, (*args[1:], *kwargs.values())))

        def after_update(*_: object) -> None:
            self._in_optimizer = False

        with (
            register_optimizer_step_pre_hook(before_update),
            register_optimizer_step_post_hook(after_update),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = _PRODUCT.fullmatch(func.__name__.partition(".")[0])
        if is_product and not self._in_optimizer and _is_floating(args[0]):
            self._dtypes.add(args[0].dtype)
        return func(*args, **(kwargs or {}))

    def warnings(self, precision: Precision) -> list[str]:
        named = precision.autocast_dtype or precision.weights_dtype
        if named is None or not self._dtypes:
            return []
        # Beside 16-bit products, a few in fp32 are usual.
        if named in self._dtypes and self._dtypes <= {named, torch.float32}:
            return []
        return [
            f"Its matrix products ran in {_names(self._dtypes)}, though its precision says "
            f"{_names({named})}. Leave dtypes to precision.cast() and precision.autocast(), "
            "or use precision=stored, which names none."
        ]


def _is_floating(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _names(dtypes: set[torch.dtype]) -> str:
    return " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
