"""Building workloads from the real config tree, as a worker does, but in this process."""

import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from places import ROOT

from mlbench.core import phases
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision
from mlbench.worker.setup import Setup, build_workload, preflight, workload_class

CONF = ROOT / "conf"
CPU = torch.device("cpu")
OPTIMIZERS = ["adamw", "nadamw", "lion", "muon", "sophia_g", "adafactor", "sgd"]


@functools.cache
def composed(*overrides):
    with initialize_config_dir(str(CONF), version_base=None):
        return compose("config", list(overrides), return_hydra_config=True)


def config_of(*overrides):
    """Composing is slow, so only the groups are composed, and the values are set afterwards."""
    groups = [word for word in overrides if (CONF / word.partition("=")[0]).is_dir()]
    tree = OmegaConf.to_container(composed(*groups))
    del tree["hydra"]
    config = OmegaConf.create({"model": None} | tree, flags={"struct": True})
    values = [word for word in overrides if word not in groups]
    for override in OverridesParser.create().parse_overrides(values):
        OmegaConf.update(
            config, override.key_or_group, override.value(), force_add=override.is_add()
        )
    return OmegaConf.to_container(config)


def optimizer(name="adamw", **settings):
    return OptimizerFactory(config_of(f"optimizer={name}")["optimizer"] | settings)


def precision(name="fp32", device=CPU):
    return Precision(device, **OmegaConf.load(CONF / "precision" / f"{name}.yaml"))


def preflighted(*overrides):
    config = config_of(*overrides)
    preflight(workload_class(config, None), config)
    return config


def built_from(config, device=CPU):
    """Without `configure`, which would change the threads and TF32 of the tests' own process."""
    factory = config["optimizer"] and OptimizerFactory(config["optimizer"])
    opened = SimpleNamespace(torch_device=device)
    return build_workload(
        Setup(config, None, opened, Precision(device, **config["precision"]), factory)
    )


@mock.patch.dict(os.environ)  # a build for the CPU hides the GPUs
def built(*overrides, device=CPU):
    return built_from(preflighted(*overrides), device)


def stepped(workload, steps):
    for _ in range(steps):
        workload.step()
    return workload


def weights_of(model):
    return torch.cat([param.detach().flatten().cpu() for param in model.parameters()])


@contextlib.contextmanager
def listening(on_entry=lambda name, every: (name, every)):
    """Yields a list that gains an item for each phase entered."""
    seen = []

    def listener(name, every):
        seen.append(on_entry(name, every))
        return contextlib.nullcontext()

    phases.listener = listener
    try:
        yield seen
    finally:
        phases.listener = None
