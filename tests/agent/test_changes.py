"""Changes to an unedited script. Each runs in a fork of this process, which spares an import."""

import multiprocessing
import runpy
import traceback
from functools import cache
from pathlib import Path
from textwrap import dedent, indent

import pytest
import torch
from conftest import slow

from mlbench.agent.loop import Loop
from mlbench.agent.patching import Patcher
from mlbench.agent.script import Script
from mlbench.agent.steps import Finder
from mlbench.core.changes import asked_changes
from mlbench.core.command import Board, Orders
from mlbench.core.errors import Skip
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request

MODEL = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(4, 4, 3, padding=1)
    def forward(self, x):
        return self.mix(x).relu()
data = TensorDataset(torch.randn(64, 4, 5, 5), torch.randint(3, (64,)))
model = nn.Sequential(Block(), Block(), nn.Flatten(), nn.Linear(100, 3))
"""
TRAIN = (
    MODEL
    + """\
torch.autograd.set_detect_anomaly(True)
def train(net, **options):
    loader = DataLoader(data, 4,  # é
                        **options)
    optimizer = torch.optim.AdamW(net.parameters(), foreach=False,)
    for inputs, labels in loader:
        outputs = net(inputs)

        loss = nn.functional.cross_entropy(outputs, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
train(model, num_workers=0)
"""
)
INFER = (
    MODEL + "with torch.no_grad():\n    for inputs, _ in DataLoader(data):\n        model(inputs)\n"
)
LIGHTNING = (
    MODEL
    + """\
import lightning
class System(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(logger=False, detect_anomaly=True, accelerator="cpu")
trainer.fit(System(), DataLoader(data))
"""
)
TRAINER = """\
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(9, (64, 4))]
settings = TrainingArguments("out", optim="adamw_torch", use_cpu=True)
Trainer(model, settings, train_dataset=data).train()
"""


@cache
def config_of(*keys):
    return Grid(Request(["workload=script", "workload.command=[x]", "device=cpu", *keys])).configs[
        0
    ]


def in_fork(config, step, loader, sending):
    def at_step():
        if loop.steps >= 3:
            other = loop.changes.loaders.other_origin(loop.loader)
            sending.send(other or Script(loop, orders).first_steps())
            raise SystemExit

    here, patcher = str(Path.cwd()), Patcher()
    orders = Orders(config, here, "none", step, False, here, here, None, None, loader=loader)
    loop = Loop(orders, Finder(Board(Path.cwd()), 60), at_step)
    loop.watch(patcher)
    patcher.start()
    torch.manual_seed(0)
    try:
        runpy.run_path(f"{here}/train.py")
    except Skip as skip:
        sending.send(skip)
    except Exception:
        sending.send(RuntimeError(traceback.format_exc()))


@pytest.fixture
def first_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def first_steps(source, *keys, step="update", loader=None):
        Path("train.py").write_text(source)
        context = multiprocessing.get_context("fork")
        receiving, sending = context.Pipe(duplex=False)
        child = context.Process(target=in_fork, args=(config_of(*keys), step, loader, sending))
        child.start()
        sending.close()
        found = receiving.recv()
        child.kill()
        if isinstance(found, Exception):
            raise found
        return found

    return first_steps


def by_hand(source, edits):
    lines = source.split("\n")
    for edit in reversed(edits):
        span = slice(edit.line - 1, edit.line - 1 + len(edit.old))
        assert (edit.file, lines[span]) == ("train.py", edit.old)
        lines[span] = edit.new
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("source", "keys", "printed"),
    [
        (
            TRAIN,
            "precision=bf16",
            '    with torch.autocast("cpu", torch.bfloat16):\n            outputs',
        ),
        (TRAIN, "precision=fp16", "scaler.unscale_(optimizer)\n        nn.utils.clip"),
        (TRAIN, "apply.optimizer=fused", "foreach=False, fused=True,)"),
        (TRAIN, "apply.optimizer=foreach", "foreach=True,)"),
        (TRAIN, "apply.batch_size=8", "DataLoader(data, 8,"),
        (
            TRAIN,
            "apply.num_workers=1 apply.persistent_workers=true",
            '{**options, "num_workers": 1',
        ),
        (TRAIN, "apply.channels_last=true", "net.to(memory_format=torch.channels_last)"),
        (TRAIN, "apply.checkpointing=true precision=bf16", "for block in net[0:2]:"),
        (TRAIN, "apply.detect_anomaly=false", "set_detect_anomaly(False)"),
        (INFER, "precision=bf16 apply.channels_last=true", "channels_last)\n    for inputs"),
        (
            LIGHTNING,
            "precision=bf16 apply.detect_anomaly=false apply.optimizer=fused",
            'detect_anomaly=False, accelerator="cpu", precision="bf16-mixed")',
        ),
        (
            TRAINER,
            "precision=bf16 apply.optimizer=fused apply.batch_size=2 apply.checkpointing=true",
            "per_device_train_batch_size=2, gradient_checkpointing=True, bf16=True",
        ),
        slow(TRAIN, "compile=true", "net.forward = torch.compile(net.forward)"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_change_is_what_its_printed_edits_make(first_steps, source, keys, printed):
    if source is LIGHTNING:
        import lightning  # noqa: F401  once, and not in each fork
    if source is TRAINER:
        from transformers import GPT2LMHeadModel, Trainer  # noqa: F401
    step = "batch" if source is INFER else "update"
    changed = first_steps(source, *keys.split(), step=step)
    asked = asked_changes(config_of(*keys.split()))
    assert changed.changed == sorted(asked) and asked.items() <= changed.ran_with.items()
    edited = by_hand(source, changed.edits)
    assert printed in edited
    same = first_steps(edited, step=step)
    assert (same.outputs, same.batches) == (changed.outputs, changed.batches)
    assert same.ran_with == changed.ran_with and not same.edits


def test_with_no_key_it_only_looks(first_steps):
    found = first_steps(TRAIN)
    assert len(found.outputs) == len(found.batches) == 3 and not found.changed
    assert found.ran_with == {
        "precision": "fp32",
        "compile": False,
        "apply.checkpointing": False,
        "apply.channels_last": False,
        "apply.optimizer": "plain",
        "apply.num_workers": 0,
        "apply.persistent_workers": False,
        "apply.pin_memory": False,
        "apply.batch_size": 4,
        "apply.detect_anomaly": True,
    }
    assert not first_steps(TRAIN, "precision=fp32", "apply.num_workers=0", "compile=false").changed


def test_a_scaled_loss_is_compared_without_its_scale(first_steps):
    plain, scaled = first_steps(TRAIN), first_steps(TRAIN, "precision=fp16")
    assert scaled.outputs[0] == pytest.approx(plain.outputs[0], rel=0.01)


def with_loop(body, start="optimizer = torch.optim.RMSprop(model.parameters())"):
    loop = "for inputs, _ in DataLoader(data):\n" + indent(dedent(body), "    ")
    return f"{MODEL}{start}\n{loop}\n"


PLAIN = "model(inputs).sum().backward()\noptimizer.step()"
LINEAR = "model = nn.Linear(5, 1); optimizer = torch.optim.SGD(model.parameters())"
STREAM = """\
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.full((5,), float(n)), 0) for n in range(99))
data = Stream()
"""


@pytest.mark.parametrize(
    ("source", "key", "why"),
    [
        (with_loop(PLAIN), "apply.optimizer=fused", "no optimizer of torch.optim with that option"),
        (with_loop(PLAIN), "apply.pin_memory=true", "a CUDA device"),
        (with_loop(PLAIN), "apply.cudnn_benchmark=true", "a CUDA device"),
        (with_loop(PLAIN), "apply.persistent_workers=true", "with workers"),
        (with_loop(PLAIN, LINEAR), "apply.channels_last=true", "no 2-D convolution"),
        (with_loop(PLAIN, LINEAR), "apply.checkpointing=true", "no repeated blocks"),
        (with_loop(PLAIN, STREAM + LINEAR), "apply.num_workers=2", "repeats the whole stream"),
        (
            with_loop("optimizer.step(lambda: model(inputs).sum().backward())"),
            "precision=fp16",
            "closure",
        ),
        (
            with_loop(f"with torch.autocast('cpu'):\n{indent(PLAIN, ' ')}"),
            "precision=fp32",
            "sets that itself, and it ran with bf16",
        ),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_key_that_cannot_take_effect_says_why(first_steps, source, key, why):
    with pytest.raises(Skip, match=f"{key} cannot take effect: .*{why}"):
        first_steps(source, key)


def test_only_the_training_loader_is_changed(first_steps):
    source = with_loop(PLAIN, f"validation = DataLoader(data, 16)\n{LINEAR}")
    origin = first_steps(source, "apply.batch_size=2")
    [edit] = first_steps(source, "apply.batch_size=2", loader=origin).edits
    assert edit.new == ["for inputs, _ in DataLoader(data, batch_size=2):"]


def test_looking_breaks_neither_odd_batches_nor_a_scripted_autocast(first_steps):
    start = f"""{LINEAR}
data = TensorDataset(torch.ones(9, 5), torch.ones(9, 999).to(torch.uint16))
@torch.jit.script
def doubled(x):
    with torch.autocast("cpu", enabled=False):
        return 2 * x"""
    assert len(first_steps(with_loop(f"doubled(inputs)\n{PLAIN}", start)).batches) == 3
