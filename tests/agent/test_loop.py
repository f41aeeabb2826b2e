"""The agent inside real commands: what it takes for a step, and what it says of one."""

import json
from pathlib import Path
from textwrap import dedent

import pytest
from clocked import ONE_OF_EACH, PLAIN, START
from conftest import slow
from places import ROOT

EXAMPLES = ROOT / "examples" / "scripts"
FIRST_LINE = START.count("\n") + 1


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
    assert phases_of(record) == {
        "data": 3,
        "backward": 6,
        "optimizer": 4,
        "other": 24,
        "forward": 96,
    }
    assert record.counts == {"samples": 24}


def test_a_step_is_a_whole_cycle_of_optimizers(loop):
    record = loop("""
        rare = Slow([torch.nn.Parameter(torch.ones(1))])
        for index in itertools.count():
            loss_of(torch.ones(8, 3)).backward()
            optimizer.step()
            if index % 3 == 2:
                rare.step()
    """)
    assert phases_of(record) == {"backward": 6, "optimizer": 16, "other": 24, "forward": 96}
    assert "a step is one whole cycle of its 2 optimizers" in record.notes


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
    record = loop(
        """
        while True:
            for batch in loader(size=18):
                loss_of(batch).backward()
                optimizer.step()
            for batch in loader(size=50, batch=25):
                loss_of(batch)
            loss_of(next(iter(loader(batch=100))))
    """,
        "measure.steps=100",
    )
    assert 5.5 < record.counts["samples"] < 6.5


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


@pytest.mark.slow
def test_drift_is_that_of_the_first_losses(measure):
    source = """
        while True:
            (model.bias.sum() * 0 + torch.get_num_threads()).backward()
            optimizer.step()
    """
    Path("train.py").write_text(START + dedent(source))
    _, doubled = measure("train.py", overrides=["device.threads=1,2"])
    assert doubled.values["drift_rel"] == 1


def test_a_script_that_ends_is_started_again_and_its_start_is_never_timed(loop):
    source = """
        spend(10_000)
        for _ in range(14):
            loss_of(torch.ones(8, 3)).backward()
            optimizer.step()
        spend(10_000)
    """
    rounds = loop(source, "measure.steps=15").timing.sets[0].rounds
    assert [sum(one.phases_ms.values()) for one in rounds] == pytest.approx([46] * 5)


@pytest.mark.parametrize(
    ("source", "kind", "phases"),
    [
        (
            "for _ in range(900): loss_of(torch.ones(8, 3)).backward(); model.weight.data -= 0",
            "backward",
            {"other": 8, "forward": 32, "backward": 2},
        ),
        (
            "with torch.inference_mode():\n    for batch in loader(): loss_of(batch)",
            "batch",
            {"data": 1, "other": 8, "forward": 32},
        ),
        slow(
            "for _ in range(900): torch.nn.Softmax(0)(loss_of(torch.ones(8, 3)))",
            "forward",
            {"other": 8, "forward": 32},
        ),
    ],
)
def test_a_script_with_no_optimizer_is_measured_by_what_it_has(measure, source, kind, phases):
    Path("run.py").write_text(START.replace("optimizer = ", "# ") + source)
    [result] = measure("run.py")
    assert phases_of(result.record) == phases
    assert result.values["step_kind"] == kind and result.values["flops"]


@pytest.mark.slow
def test_reading_the_data_before_training_is_not_taken_for_the_step(measure):
    reads_first = START.replace("optimizer = ", "def make(): return ")
    source = "total = sum(map(len, loader()))\noptimizer = make()\nspend(total)\n"
    Path("train.py").write_text(reads_first + source + PLAIN + "    spend(4000 - total)\n")
    [result] = measure("train.py")
    assert phases_of(result.record) == ONE_OF_EACH


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_a_line_of_the_loop_can_be_the_step(measure, words):
    source = "while True:\n    for _ in range(3):\n        spend(5)\n        optimizer.step()\n"
    Path("train.py").write_text(START + source)
    [result] = measure(*words, overrides=[f"workload.step=train.py:{FIRST_LINE}"])
    assert phases_of(result.record) == {"other": 15, "optimizer": 12}


def test_an_optimizer_from_a_pickle_is_seen(measure):
    Path("train.py").write_text(
        START.replace("optimizer = ", "import pickle; optimizer = None; unused = lambda: ")
        + "optimizer = Slow.__new__(Slow)\n"
        + "optimizer.__setstate__(torch.optim.SGD(model.parameters()).__getstate__())\n"
        + PLAIN
    )
    assert phases_of(measure("train.py")[0].record) == ONE_OF_EACH


def test_watching_modules_costs_the_compiler_no_graph(loop):
    record = loop("""
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        layers = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()) for _ in range(2)]
        net = torch.compile(torch.nn.Sequential(*layers), backend=backend, fullgraph=True)
        for batch in loader():
            loss_of(net(batch)).backward()
            optimizer.step()
            assert len(graphs) == 1
    """)
    assert phases_of(record) == ONE_OF_EACH


def test_a_module_that_holds_the_whole_loop_is_no_forward_pass(loop):
    record = loop("""
        class Trainer(torch.nn.Module):
            def forward(self):
                for batch in loader():
                    loss_of(batch).backward()
                    optimizer.step()
        Trainer()()
    """)
    assert phases_of(record) == ONE_OF_EACH


def test_without_a_loader_there_is_no_rate(loop):
    record = loop("while True: loss_of(torch.ones(8, 3)).backward(); optimizer.step()")
    assert (record.status, record.counts) == ("ok", {})


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("for _ in range(3): optimizer.step()", "ended 1 step after its start"),
        ("sys.exit(0)", "ended without a step"),
        ("sys.exit('no data')", 'exited with code 1. Its last line was "no data"'),
        ("{}['lr']", f"raised KeyError: 'lr' (train.py, line {FIRST_LINE}"),
        ("input('Go on?')", f"waits for input (train.py, line {FIRST_LINE}"),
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


@pytest.mark.parametrize(
    ("words", "samples"),
    [
        (["with_lightning.py", "--accumulate", "2"], 64),
        (["with_transformers.py", "--accumulate", "2"], 8),
        (["with_hydra.py", "batch_size=16"], 16),
    ],
)
@pytest.mark.slow
def test_the_libraries(measure, words, samples):
    (result,) = measure(EXAMPLES / words[0], *words[1:])
    assert result.record.status == "ok", result.record.reason
    assert result.record.counts == {"samples": samples}
    assert set(result.record.timing.sets[0].rounds[0].phases_ms) == set(ONE_OF_EACH)
    assert not any("helpers" in warning.text for warning in result.record.warnings)
