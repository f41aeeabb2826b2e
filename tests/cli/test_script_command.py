"""A script after `--` on the command line."""

from pathlib import Path

import pytest
from clocked import PLAIN, START
from conftest import ONCE, slow

import mlbench
from mlbench.cli.parser import with_script_as_overrides
from mlbench.core.command import filled_command
from mlbench.core.protocol import Machine
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.plan.request import Request
from mlbench.run.preflight import Preflight

ODD_WORDS = [
    *["", " ", "a b", "a,b", "it's", '"q"', "é", "007", "null", "-m", "--", "x=[1,2]"],
    *['{"lr": 0.1}', "${oc.env:HOME}", "${a", r"\${b}", r"\\${c}", "C:\\dir\\", "a\\'b", "a\nb"],
]


def grid_of(*argv):
    return Grid(Request(with_script_as_overrides(list(argv))))


def test_every_word_reaches_the_script_as_typed():
    config = grid_of("--", "train.py", *ODD_WORDS).configs[0]
    assert config["workload"]["command"] == ["train.py", *ODD_WORDS]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("False,True,false", ["False", "True", "false"]),
        ("3.10,3.1,1e-3,1_000,007", ["3.10", "3.1", "1e-3", "1_000", "007"]),
        ("choice(True,'a,b',None)", ["True", "a,b", "None"]),
        ("TRUE", ["TRUE"]),
        ("range(1,3)", ["1", "2"]),
        ("'','--amp'", [None, "--amp"]),
    ],
)
def test_a_value_goes_into_its_placeholder_as_typed(server, values, words):
    grid = grid_of(f"+sweep.network={values}", "--", "true", "{network}", "--n={network}")
    with Preflight(server, {}) as preflight:
        points = Planner(grid, preflight, "cpu").plan()
    expected = [["true", word, f"--n={word}"] if word else ["true"] for word in words]
    assert [filled_command(point.config) for point in points] == expected


def test_overrides_after_the_dashes_are_still_overrides():
    argv = ["-m", "--", "workload=bptt", "seed=1"]
    assert with_script_as_overrides(argv) == argv


def test_a_sweep_names_the_wait_for_data_and_resumes(command):
    slow_data = START.replace("    spend(1)\n", "    spend(float(sys.argv[1]))\n")
    Path("train.py").write_text(slow_data + PLAIN)
    argv = ["+sweep.wait=1,46", *ONCE, "hydra.sweep.dir=out", "-m", "--", "python", "train.py"]
    first = command(*argv, "{wait}", "${kept}")
    assert first.returncode == 0, first.stderr
    said = " ".join(first.stdout.split())
    assert "The loop is waiting for data: 50% of the step at wait=46. Try more" in said
    assert "precision" not in said
    table = mlbench.load("out")
    assert (table["data_ms"] / table["backward_ms"]).tolist() == pytest.approx([0.5, 23])
    assert table["precision"].isna().all()
    assert "2 of 2 points are already finished" in command("resume", "out").stderr


def test_a_script_keeps_torchs_own_tf32_default(command):
    Path("train.py").write_text(START + "assert torch.backends.cudnn.allow_tf32\n" + PLAIN)
    assert command(*ONCE, "--", "train.py").returncode == 0


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["--"], "No command follows --"),
        (["train.py"], "put -- before it"),
        (["workload=script"], "Put your command after --"),
        (["workload=bptt", "--", "train.py"], "Remove workload=bptt"),
        (["--", "python"], "names no script"),
        (["--", "no-such-launcher", "train.py"], "no program or file"),
        (["workload.step=epoch", "--", "train.py"], "as in train.py:42"),
        (["workload.guard=off", "--", "train.py"], "one of: auto, overlay"),
        (["--", "missing.py"], "There is no file missing.py"),
        (["+sweep.batch=1", "--", "train.py", "{bacth}"], "never uses sweep.batch"),
        (["apply.optimizer=fast", "--", "train.py"], "one of: fused, foreach"),
        (["apply.num_workers=2"], "The apply keys change a script"),
        (["+config.depth=2", "--", "train.py"], "Name that file"),
        (["workload.config=a.yaml", "+config.depth=2", "--", "train.py"], "No such file"),
        (
            ["workload.config=a.yaml", "+config.a=2", "workload.guard=none", "--", "train.py"],
            "would replace your a.yaml",
        ),
        (["device.card=L4", "--", "train.py"], "device.card is for `estimate`"),
        (["optimizer=sgd", "--", "train.py"], "optimizer cannot reach a script"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(command, argv, said):
    Path("train.py").write_text("raise SystemExit('it ran')")
    result = command(*argv)
    assert result.returncode == 2
    assert said in result.stderr


def test_the_device_is_the_one_that_the_script_uses(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(START + "torch.save({}, 'model.pt')\n" + PLAIN)
    grid = grid_of("--", "train.py")
    with Preflight(server, {}, Machine({}, {"cuda": 1, "cpu": 1}, {}, {})) as preflight:
        [point] = Planner(grid, preflight, "cuda").plan()
    assert (point.config["device"]["type"], point.labels["device"]) == ("cpu", "cpu")
    assert not Path("model.pt").exists()


@pytest.mark.parametrize("guard", ["overlay", slow("confine")])
def test_a_point_gets_its_own_config_file_and_precision(command, needs, guard):
    needs(guard)
    reading = "import json\nbatch = json.load(open('small.json'))['batch']\n"
    Path("train.py").write_text(START + reading + PLAIN.replace("loader()", "loader(batch=batch)"))
    Path("small.json").write_text('{"batch": 8}')
    keys = ["workload.config=small.json", "+config.batch=5", "precision=fp32,bf16", "-m"]
    done = command(*keys, f"workload.guard={guard}", *ONCE, "hydra.sweep.dir=out", "--", "train.py")
    assert done.returncode == 0, done.stderr
    plain, half = mlbench.load("out").itertuples()
    assert plain.samples_per_s * plain.step_ms == pytest.approx(5000)
    assert (plain.drift_rel, half.drift_own) == (0, 0) and 0 < half.drift_rel < 0.02
    assert Path("small.json").read_text() == '{"batch": 8}'


def test_tune_finds_a_planted_waste_and_prints_its_edit(command):
    waste = "torch.autograd.set_detect_anomaly(True)\n"
    waste += "model.register_forward_hook(lambda *_: spend(47 * torch.is_anomaly_enabled()))\n"
    Path("train.py").write_text(START + waste + PLAIN)
    pinned = ["precision=stored", "compile=null", "apply.optimizer=null"]
    keys = [*pinned, "measure.sets=2", "measure.steps=4", "measure.seconds=0.01"]
    done = command("tune", *keys, "hydra.sweep.dir=out", "--", "train.py")
    assert done.returncode == 0, done.stderr
    line = START.count("\n") + 1
    assert f"train.py:{line}\n- torch.autograd.set_detect_anomaly(True)\n+ torch" in done.stdout
    assert mlbench.load("out").query("best").ratio.tolist() == pytest.approx([0.5])
    assert "Trying" not in command("resume", "out").stderr


GROWING = """\
import collections, torch
from torch.utils.data import DataLoader
model, kept = torch.nn.Linear(4, 1).cuda(), collections.deque(maxlen=40)
optimizer, best = torch.optim.SGD(model.parameters()), 9
for epoch in range(9):
    for batch in DataLoader(torch.randn(9999, 4)):
        kept.append(torch.empty(2**17, device="cuda"))
        loss = model(batch.cuda()).sum()
        loss.backward()
        optimizer.step()
        print("%d" % loss.item(), f"{loss.item() / 2:.3f}", loss)
    with torch.no_grad():
        if torch.randn(25 * 2**20, device="cuda").sum().item() < best:
            torch.save(model.state_dict(), "best.pt")
"""


def test_an_estimate_has_what_the_loop_keeps_and_its_validation(command):
    Path("train.py").write_text(GROWING)
    done = command("estimate", "device.card=l4", "hydra.sweep.dir=out", "--", "train.py")
    [row] = mlbench.load("out").itertuples()
    workspaces = 2 * 8_519_680 / 2**20
    assert row.predicted_peak_mib == pytest.approx(20 + 100 + workspaces, abs=0.1), done.stdout
    assert (row.fits, round(row.limit_mib / 1024)) == ("yes", 22)


def test_an_estimate_names_the_line_that_branches_on_a_value(command):
    Path("train.py").write_text(
        GROWING.replace("        print(", "        if loss.item() > 9: print(")
    )
    command("estimate", "hydra.sweep.dir=out", "--", "train.py")
    assert "train.py, line 11 (in <module>) branches" in mlbench.load("out").reason[0]
