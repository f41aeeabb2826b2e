"""The kinds of device, and where on them a point runs. Free of torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from mlbench.core.config import Config, rank_count
from mlbench.core.errors import UserError

MIB = 2**20


@dataclass(frozen=True)
class DeviceKind:
    name: str  # torch's, and the value of `device.type`
    worker_class: str  # its subclass of `Device`, as "module:name"
    is_host: bool  # the step's arithmetic runs on the host's cores
    own_memory: bool  # its tensors take none of the host's memory
    slice_s: float  # how long one turn lasts
    matrix_size: int  # of a product that keeps it busy
    has_tf32: bool = False
    is_profiled: bool = True  # torch's profiler sees its work, and not only the host's
    context_bytes: int = 0  # what each process holds on it, outside the allocator's pool
    visible_variable: str | None = None  # the environment variable that chooses cards
    backend: str = "gloo"  # of torch.distributed

    @property
    def shares_host_memory(self) -> bool:
        """Whether it is a GPU whose tensors take the host's memory, unseen in a process's size."""
        return not (self.is_host or self.own_memory)


# In the order in which `device=auto` prefers them. A CPU's slice is shorter than a neighbour's
# burst, so that a burst falls on both sides. A GPU's hides the filling and draining of its queue.
_KINDS = [
    DeviceKind(
        "cuda",
        "mlbench.worker.cuda:Cuda",
        is_host=False,
        own_memory=True,
        slice_s=0.2,
        matrix_size=8192,
        has_tf32=True,
        context_bytes=768 * MIB,
        visible_variable="CUDA_VISIBLE_DEVICES",
        backend="nccl",
    ),
    DeviceKind(
        "mps",
        "mlbench.worker.mps:Mps",
        is_host=False,
        own_memory=False,
        slice_s=0.2,
        matrix_size=2048,
        is_profiled=False,
    ),
    DeviceKind(
        "cpu",
        "mlbench.worker.devices:Cpu",
        is_host=True,
        own_memory=False,
        slice_s=0.05,
        matrix_size=512,
    ),
]
KINDS = {kind.name: kind for kind in _KINDS}
HOST = KINDS["cpu"]
CLUSTER_GPU = KINDS["cuda"]  # what a Slurm job gets when it asks for a GPU
# The total that CUDA reports, as in torch's errors for lack of memory, rounded down. It is less
# than the figure on the box, most of all where error correction takes its share.
CARD_GIB = {
    "T4": 14.5,
    "V100-16GB": 15.7,
    "V100-32GB": 31.7,
    "L4": 21.9,
    "A10": 21.9,
    "A10G": 21.9,
    "RTX3090": 23.5,
    "RTX4090": 23.5,
    "L40S": 44.3,
    "A40": 44.3,
    "A6000": 47.4,
    "A100-40GB": 39.3,
    "A100-80GB": 79.1,
    "H100": 79.1,
    "H200": 139.7,
    "B200": 178.3,
}


def card_named(typed: object) -> object:
    """Its name in CARD_GIB, however it is spelt. Anything else is returned as it is."""

    def bare(name: object) -> str:
        return re.sub(r"NVIDIA|GEFORCE|TESLA|GB$|[\W_]", "", str(name).upper())

    return next((name for name in CARD_GIB if bare(name) == bare(typed)), typed)


def kind_named(name: str) -> DeviceKind:
    if name not in KINDS:
        raise UserError(f"There is no kind of device named {name!r}. Use {', '.join(KINDS)}.")
    return KINDS[name]


@dataclass(frozen=True)
class Placement:
    """Where a point runs: `ranks` processes, on consecutive cards from `index` or on the host."""

    kind: DeviceKind
    index: int
    ranks: int

    @classmethod
    def of(cls, config: Config) -> "Placement":
        device = config["device"]
        return cls(kind_named(device["type"]), device["index"], rank_count(config))

    @property
    def cards(self) -> range:
        return range(self.index, self.index + self.ranks)

    def card_names(self, variables: Mapping[str, str | None]) -> list[str]:
        """Names that hold whichever cards a process with these variables can see."""
        visible = (variables.get(self.kind.visible_variable or "") or "").split(",")
        return [dict(enumerate(visible)).get(card) or str(card) for card in self.cards]
