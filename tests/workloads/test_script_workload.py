"""`workload=script` in real workers. A script that replaces the clock has known phase times."""

import json
import re
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from places import ROOT

from mlbench.core.errors import UserError
from mlbench.workloads.script import Script
from mlbench.workloads.script.endings import ended_early
from mlbench.workloads.script.launch import Program, program_of
from mlbench.workloads.script.turns import Turns

EXAMPLES = ROOT / "examples" / "scripts"
START = """\
import itertools, sys, time, torch, mlbench
from torch.utils.data import DataLoader
now = 0.0
def spend(ms):
    global now
    now += ms / 1000
time.perf_counter = lambda: now
class Slow(torch.optim.SGD):
    def step(self, closure=None):
        spend(4)
        return super().step(closure)
model = torch.nn.Linear(3, 1)
model.weight.register_hook(lambda _: spend(2))
optimizer = Slow(model.parameters(), lr=0.001)
def collate(rows):
    spend(1)
    return torch.stack(rows)
def loader(size=4000, batch=8):
    return DataLoader(torch.ones(size, 3), batch, collate_fn=collate)
def loss_of(batch):
    spend(8)
    return model(batch).square().mean()
"""
PLAIN = "for batch in loader():\n    loss_of(batch).backward()\n    optimizer.step()\n"
ONE_OF_EACH = {"data": 1, "backward": 2, "optimizer": 4, "other": 8}


@pytest.fixture
def measure(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def measure(*words, overrides=()):
        command = f"workload.command={json.dumps(list(map(str, words)))}"
        return run("workload=script", command, "measure.sets=1", *overrides)

    return measure


@pytest.fixture
def loop(measure):
    def loop(source, *overrides):
        Path("train.py").write_text(START + dedent(source))
        return measure("train.py", overrides=overrides)[0].record

    return loop


def phases_of(record):
    assert record.status == "ok", record.reason
    return pytest.approx(record.timing.sets[0].rounds[-1].phases_ms)


def test_a_plain_loop_has_its_phases_samples_flops_and_file(loop):
    record = loop(PLAIN)
    assert phases_of(record) == ONE_OF_EACH
    assert record.counts == {"samples": 8}
    assert record.flops.flops == 2 * (2 * 8 * 3)  # forward, and the weight's gradient
    assert "train.py" in str(record)


def test_a_closure_is_not_optimizer_time_and_accumulation_is_one_step(loop):
    record = loop("""
        batches = iter(loader())
        def closure():
            for _ in range(3):
                loss_of(next(batches)).backward()
        while True:
            optimizer.step(closure=closure)
    """)
    assert phases_of(record) == {"data": 3, "backward": 6, "optimizer": 4, "other": 24}
    assert record.counts == {"samples": 24}


def test_a_step_is_a_whole_cycle_of_optimizers(loop):
    record = loop("""
        rare = Slow([torch.nn.Parameter(torch.ones(1))])
        for index, batch in enumerate(loader()):
            loss_of(batch).backward()
            optimizer.step()
            if index % 3 == 2:
                rare.step()
    """)
    assert phases_of(record) == {"data": 3, "backward": 6, "optimizer": 16, "other": 24}
    assert record.counts == {"samples": 24}


def test_a_skipped_update_ends_a_step_and_is_reported(loop):
    record = loop("""
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        for index, batch in enumerate(loader()):
            optimizer.zero_grad()
            scaler.scale(loss_of(batch) * (1 if index % 2 else torch.inf)).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert record.counts == {"samples": 8}
    assert any("loss scaler skipped" in warning.text for warning in record.warnings)


def test_a_short_last_batch_counts_and_validation_does_not(loop):
    record = loop("""
        while True:
            for batch in loader(size=18):
                loss_of(batch).backward()
                optimizer.step()
            for batch in loader(size=50, batch=25):
                loss_of(batch)
            loss_of(next(iter(loader(batch=100))))
    """)
    assert record.counts == {"samples": 6}


def test_the_scripts_own_phase_and_modes_may_span_an_update(loop):
    record = loop("""
        for batch in loader():
            loss_of(batch).backward()
            with mlbench.phase("update"), torch.inference_mode():
                optimizer.step()
                spend(16)
    """)
    assert phases_of(record) == ONE_OF_EACH | {"update": 16}
    assert record.flops.flops == 96


def test_an_update_inside_a_compiled_function(loop):
    record = loop("""
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        for batch in loader():
            loss_of(batch).backward()
            update()
    """)
    assert phases_of(record) == ONE_OF_EACH
    assert record.flops.flops == 96


def test_drift_is_that_of_the_first_losses(measure):
    source = """
        while True:
            (model.bias.sum() * 0 + torch.get_num_threads()).backward()
            optimizer.step()
    """
    Path("train.py").write_text(START + dedent(source))
    _, doubled = measure("train.py", overrides=["device.threads=1,2"])
    assert doubled.values["drift_rel"] == 1


def test_the_advice_for_a_short_script_makes_it_measurable(loop):
    source = """
        time.perf_counter = time.monotonic  # the advice depends on the real pace
        for _ in range(3000):
            loss_of(torch.ones(8, 3)).backward()
            optimizer.step()
    """
    reason = loop(source, "measure.steps=4000").reason
    assert "ended after 3,000 updates" in reason
    [advice] = re.findall(r"measure\.steps=\d+", reason)
    assert loop(source, advice).status == "ok"


def test_the_advice_leaves_updates_for_the_lead_ins_of_a_short_step():
    assert "measure.steps=19." in str(ended_early("train.py", 100, step_s=0.06))
    assert "measure.steps" not in str(ended_early("train.py", 100, step_s=0.0004))


def test_parameters_on_another_device_are_refused(loop):
    record = loop('optimizer = Slow([torch.ones(1, device="meta")]); optimizer.step()')
    assert "trains on meta, while cpu is measured. Set device=meta" in record.reason


def test_without_a_loader_there_is_no_rate(loop):
    record = loop("while True: loss_of(torch.ones(8, 3)).backward(); optimizer.step()")
    assert (record.status, record.counts) == ("ok", {})


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("for _ in range(3): optimizer.step()", "ended after 3 updates"),
        ("sys.exit(0)", "ended without an optimizer update"),
        ("while True: model.bias.sum().backward()", "5,000 backward passes without"),
        ("{}['lr']", "raised KeyError: 'lr' (train.py, line 23"),
        ("input('Go on?')", "waits for input (train.py, line 23"),
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--x'])",
            "stopped at its arguments: unrecognized arguments: --x",
        ),
    ],
)
def test_a_script_that_cannot_be_measured_is_explained(loop, source, said):
    record = loop(source)
    assert record.status == "error"
    assert said in record.reason


def test_a_script_that_runs_out_of_memory_is_oom(loop):
    assert loop("torch.empty(2**60, dtype=torch.uint8)").status == "oom"


@pytest.mark.parametrize("words", [["python", "-u", "code/train.py"], ["-m", "code_.train"]])
def test_the_script_starts_as_python_starts_it(measure, tmp_path, words):
    is_module = words[0] == "-m"
    folder = tmp_path / ("code_" if is_module else "code")
    folder.mkdir()
    checks = f"""
        assert __name__ == "__main__" and sys.modules["__main__"].model is model
        assert sys.argv[0].endswith("train.py") and sys.argv[1:] == ["--lr", "a b"]
        assert sys.path[0] == {str(tmp_path if is_module else folder)!r}
    """
    (folder / "train.py").write_text(START + dedent(checks) + PLAIN)
    (result,) = measure(*words, "--lr", "{lr}", overrides=["+sweep.lr='a b'"])
    assert result.record.status == "ok", result.record.reason


@pytest.mark.parametrize(
    ("words", "samples"),
    [
        (["with_lightning.py", "--accumulate", "2"], 64),
        (["with_transformers.py", "--accumulate", "2"], 8),
        (["with_hydra.py", "batch_size=16"], 16),
    ],
)
def test_the_libraries(measure, words, samples):
    (result,) = measure(EXAMPLES / words[0], *words[1:])
    assert result.record.status == "ok", result.record.reason
    assert result.record.counts == {"samples": samples}
    assert set(result.record.timing.sets[0].rounds[0].phases_ms) == set(ONE_OF_EACH)
    assert not any("helpers" in warning.text for warning in result.record.warnings)


def test_modes_stay_on_their_own_side():
    seen = []

    def look():
        seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    def script():
        with torch.no_grad(), torch.autocast("cpu"):
            turns.pause()
            look()
        turns.pause()
        look()

    turns = Turns(script)
    turns.resume()
    look()
    turns.resume()
    with torch.no_grad():
        turns.resume()
    assert seen == [(True, False), (False, True), (True, False)]


def test_commands():
    assert program_of(["python3", "-m", "a.b", "-u"]) == Program("a.b", True, ["-u"])
    for words, said in [
        (["python"], "names no script"),
        (["torchrun", "train.py"], "starts the ranks itself"),
        (["absent.py"], "no file absent.py"),
        (["-O", "train.py"], "option -O"),
        (["old/bin/python", "train.py"], "env.python=old/bin/python"),
    ]:
        with pytest.raises(UserError, match=said):
            Script(words, torch.device("cpu"))
