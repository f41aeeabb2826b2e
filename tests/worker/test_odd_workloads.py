"""Outputs, steps, names and dtypes that are ordinary, but not what mlbench expects."""

import asyncio
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ONCE
from torch import nn
from training_support import precision

from mlbench.core.contract import refuse_lazy
from mlbench.core.errors import UserError
from mlbench.report.answer import answer
from mlbench.worker.drift import default_drift
from mlbench.worker.hooks import Hooks
from mlbench.worker.precision import ProductWatch, enforce

HOLDERS = {
    "reversed array": lambda x: {"joints": np.array([x, 1.0])[::-1], "names": np.array(["a"])},
    "dataclass": lambda x: make_dataclass("Out", ["a", "b"])(torch.tensor([x]), None),
    "named tuple": lambda x: namedtuple("Out", "a b")("text", np.float32(x)),
    "object": lambda x: SimpleNamespace(boxes=[[1, x]]),
    "number": lambda x: x,
    "sparse": lambda x: torch.tensor([0, x]).to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([torch.tensor([x])], layout=torch.jagged),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_drift_finds_numbers_in_any_container(holder):
    assert default_drift(HOLDERS[holder](2.5), HOLDERS[holder](2.0))["drift_max"] == 0.5


async def stream():
    yield


@pytest.mark.parametrize("step", [stream, lambda: asyncio.sleep(0), lambda: (n for n in [1])])
def test_work_that_would_never_run_is_refused(step):
    with pytest.raises(UserError, match="would never run"):
        refuse_lazy(step(), "step()")


@pytest.mark.parametrize("member", [nn.Linear(2, 2), torch.ones(3), torch.relu, lambda x: x, 0.5])
def test_a_hooks_name_may_mean_something_else(member):
    names = ["output", "drift", "examine", "facts", "notes", "warnings", "latency", "task_keys"]
    hooks = Hooks(SimpleNamespace(**dict.fromkeys(names, member)))
    assert not (hooks.has_output() or hooks.has_examine() or hooks.latency())
    assert hooks.notes() == hooks.warnings() == hooks.task_keys() == []
    assert hooks.facts().values == Hooks(SimpleNamespace(counts=member)).counts() == {}
    assert hooks.drift(3.0, 2.0).values["drift_max"] == 1


@pytest.mark.parametrize(
    ("label", "dtype", "autocast", "ran"),
    [
        ("fp32", torch.float32, False, None),
        ("bf16", torch.float32, True, None),
        ("stored", torch.bfloat16, False, None),
        ("fp32", torch.float32, True, "bfloat16"),
        ("fp32", torch.float64, False, "float64"),
        ("fp16", torch.float32, True, "bfloat16"),
        ("bf16", torch.float32, False, "float32"),
    ],
)
def test_products_in_another_dtype_than_the_label_are_warned_of(label, dtype, autocast, ran):
    watch, layer = ProductWatch(), nn.Linear(2, 2, dtype=dtype)
    with watch.watching(), torch.autocast("cpu", enabled=autocast):
        layer(torch.ones(2, 2, dtype=dtype))
    said = [text.partition(",")[0] for text in watch.warnings(precision(label))]
    assert said == ([f"Its matrix products ran in {ran}"] if ran else [])


def test_an_optimizers_own_products_are_not_held_against_the_label():
    watch, layer = ProductWatch(), nn.Linear(2, 2, bias=False)
    with watch.watching():
        layer(torch.ones(2, 2)).sum().backward()
        torch.optim.Muon(layer.parameters()).step()
    assert watch.warnings(precision()) == []


def test_weights_that_were_never_cast_are_refused(monkeypatch):
    weights = list(nn.Linear(2, 2, dtype=torch.bfloat16).parameters())
    monkeypatch.setattr("mlbench.worker.precision.live_tensors", lambda: weights)
    fp32 = precision()
    with pytest.raises(UserError, match="weights are in bfloat16"), enforce(fp32):
        fp32.autocast()


SUBJECT = """
import dataclasses, numpy, torch
class Odd:
    def __init__(self, kind):
        self.kind, self.noise = kind, numpy.random.default_rng().normal(size=50)
    def step(self):
        x = torch.ones(2, 2, dtype=torch.float64 if self.kind == "twin" else None)
        return (x @ x for _ in [1]) if self.kind == "lazy" else x @ x
    def output(self):
        local = dataclasses.make_dataclass("Local", ["values"])
        return local(self.noise[:5] if self.kind == "short" else self.noise)
"""


def test_a_sweep_reports_each_oddity(run, tmp_path, monkeypatch):
    (tmp_path / "odd.py").write_text(SUBJECT)
    monkeypatch.chdir(tmp_path)
    kinds = "+sweep.kind=base,twin,short,lazy"
    results = run("workload=custom", "workload._target_=odd.Odd", kinds, *ONCE)
    _, twin, short, lazy = (result.values for result in results)
    assert twin["drift_rel"] is None and "not repeatable" in twin["drift_reason"]
    assert "ran in float64" in twin["warnings"]
    assert short["drift_reason"].endswith("[5], not [50]")
    assert "The output of kind=short has another shape" in " ".join(answer(results))
    assert lazy["status"] == "error" and "returned a generator" in lazy["reason"]
