import subprocess
import sys

import pytest
from conftest import ONCE, custom, slow

from mlbench.core.errors import UserError
from mlbench.core.protocol import Machine
from mlbench.plan.config_tree import CONF
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.plan.request import ConfigFiles, Request
from mlbench.run.machines import require_device
from mlbench.run.preflight import Preflight


@pytest.fixture
def plan(server):
    def plan(*overrides, auto="cpu", config_dir=None):
        with Preflight(server, {}) as preflight:
            grid = Grid(Request(list(overrides), files=ConfigFiles(config_dir)))
            return Planner(grid, preflight, auto).plan()

    return plan


def pairs(points):
    return {point.title: point.baseline and point.baseline.title for point in points}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sweep.n_latnt=5", "Did you mean sweep.n_latent?"),
        ("n_latent=5", "Did you mean sweep.n_latent?"),
        ("workload=bppt", "Did you mean bptt?"),
        ("workload=null", "no workload named"),
        ("model=gpt2", "model=hf model.name=gpt2"),
        ("model.name=gpt2", "add model=hf"),
        ("device=cuda:1", "device.index=1"),
        ("precision=half", "The choices are: bf16"),
        ("sweep.n_latent=-1", "a whole number from 0"),
        ("sweep.batch_size=2.5", "a whole number from 1"),
        ("sweep.batch_size=true", "a whole number from 1"),
        ("sweep.batch_size=", "is empty"),
        ("sweep.n_latent=0, 5", "Cannot read"),
        ("sweep.n_latent", "key=value"),
        ("workload.data=a(1).json", "quote it"),
        ("measure.seconds=0", "above 0"),
        ("measure.seconds=nan", "above 0"),
        ("+measure.second=3", "Did you mean seconds?"),
        ("measure=3", "must hold keys"),
        ("foo=1", "no key foo"),
        ("compile=fast", "reduce-overhead"),
        ("seed=${nothing}", "cannot be resolved"),
        ("+baseline.windw=1", "names no column"),
        ("+baseline.n_latent=-1", "a whole number from 0"),
        ("+sweep.precision=bf16", "mlbench passes itself"),
        ("workload=custom", "needs a class"),
        ("workload=optimizers optimizer=lion optimizer.fused=true", "lion has no key"),
        ("hydra/launcher=joblib", "cannot work"),
        ("hydra/sweeper=optuna", "cannot work"),
        ("hydra.nonsense=1", "cannot be composed"),
        ("sweep.n_latent=range(0,2000) -m", "2,000 points"),
        ("sweep.n_latent=range(50) seed=range(50) -m", "2,500 points"),
        ("sweep.n_latent=interval(0,1) -m", "not a grid"),
    ],
)
def test_the_config_alone_refuses(overrides, message):
    words = overrides.split()
    with pytest.raises(UserError) as refusal:
        Grid(Request([word for word in words if word != "-m"], multirun="-m" in words))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*custom("Spin"), "precision=fp32,bf16"], "no `precision` argument"),
        ([*custom("Spin"), "compile=true"], "no `compile` argument"),
        ([*custom("Spin"), "optimizer=adamw,lion"], "no `optimizer` argument"),
        ([*custom("Spin"), "model=symbol"], "no `model` argument"),
        ([*custom("Spin"), "device=cuda"], "no `device` argument"),
        ([*custom("Spin"), "+sweep.sample=1"], "Did you mean samples?"),
        (custom("Periodic"), "Add +sweep.every="),
        (custom("Absent"), "has no 'Absent'"),
        (custom("spin"), "step() method"),
        (["workload=custom", "workload._target_=nowhere.Train"], "no module 'nowhere'"),
        (["workload.data=absent.json"], "absent.json"),
        (["optimizer.lr=0.1"], "no `optimizer` argument"),
    ],
)
def test_the_class_refuses_before_any_measuring(plan, overrides, message):
    with pytest.raises(UserError) as refusal:
        plan(*overrides)
    assert message in str(refusal.value)


def test_an_absent_device():
    counts = {"cpu": 1, "cuda": 0, "mps": 0}
    with pytest.raises(UserError, match="built without CUDA"):
        require_device("cuda", 0, Machine({"cuda": None}, counts, {}, {}))
    with pytest.raises(UserError, match=r"device\.index=1"):
        require_device("cuda", 1, Machine({"cuda": "13.0"}, counts | {"cuda": 1}, {}, {}))


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("sweep.n_latent=-1", 2)])
def test_help_and_config_errors_import_no_torch_and_start_nothing(tmp_path, argument, code):
    program = (
        "import subprocess, sys; from mlbench.main import main; subprocess.Popen.__init__ = None; "
        f"assert main([{argument!r}]) == {code}; assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert argument.partition("=")[0] in done.stdout + done.stderr and not list(tmp_path.iterdir())


def test_the_first_point_is_the_baseline_when_none_departs_from_the_reference(plan):
    assert pairs(plan("sweep.n_latent=5,0")) == {"n_latent=5": None, "n_latent=0": "n_latent=5"}


def test_the_reference_is_added_for_each_point_that_needs_it(plan):
    assert pairs(plan("sweep.n_latent=3,5", "sweep.window=1")) == {
        "n_latent=3 window=null": None,
        "n_latent=3 window=1": "n_latent=3 window=null",
        "n_latent=5 window=null": None,
        "n_latent=5 window=1": "n_latent=5 window=null",
    }


def test_the_users_baseline_is_laid_over_the_reference(plan):
    *_, point = plan("sweep.window=1", "precision=bf16", "+baseline.precision=fp32")
    assert point.baseline.title == "precision=fp32 window=null"


def test_a_baseline_need_not_have_the_keys_of_another_optimizer(plan):
    baseline, point = plan("workload=optimizers", "optimizer=sophia_g", "optimizer.hessian_every=3")
    assert point.baseline.id == baseline.id and "hessian_every" not in baseline.config["optimizer"]


def test_equal_values_are_twins(plan):
    first, twin = plan("sweep.n_latent=5,5")
    assert twin.baseline.id == first.id and twin.id != first.id and twin.config == first.config


def test_default_sizes_follow_the_device_and_never_replace_the_users(plan):
    def sizes(*overrides, auto):
        points = plan("workload=lm_train", *overrides, auto=auto)
        return {
            (p.config["sweep"]["batch_size"], p.choices["precision"], bool(p.notes)) for p in points
        }

    assert sizes(auto="cuda") == {(8, "bf16", False)}
    assert sizes("precision=fp32", auto="mps") == {(8, "fp32", False)}
    assert sizes(auto="cpu") == sizes("device=cpu,cuda", auto="cuda") == {(2, "fp32", True)}
    assert sizes("sweep.batch_size=8", "sweep.seq_len=340", auto="cpu") == {(8, "fp32", False)}


def test_an_experiments_values_stand_even_where_they_are_the_defaults(plan, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nsweep: {batch_size: 128}")
    [point] = plan("+experiment=mine", config_dir=str(tmp_path))
    assert point.config["sweep"]["batch_size"] == 128


def test_the_bptt_experiment_and_the_command_line_narrowing_it(plan):
    points = plan("experiment=bptt")
    assert len(points) == 20 and {point.config["sweep"]["batch_size"] for point in points} == {128}
    assert sum(point.failure is not None for point in points) == 4  # windows of D or more
    assert len(plan("experiment=bptt", "sweep.n_latent=10")) == 4


TINY = {
    "bptt": "model=symbol_tiny sweep.n_latent=3 sweep.window=null,1 sweep.batch_size=2",
    "lm_generate": "model=minimind_tiny sweep.batch_size=2 sweep.prompt_len=8 sweep.new_tokens=3",
    "lm_train": "model=minimind_tiny sweep.batch_size=2 sweep.seq_len=8",
    "optimizers": "model=decoder_tiny sweep.batch_size=2 sweep.seq_len=8",
    "vla_infer": "model=smolvla_tiny",
    "vla_train": "model=tinyvla_tiny sweep.batch_size=2,4",
}
EXPERIMENTS = sorted(file.stem for file in CONF.glob("experiment/*.yaml"))


@pytest.mark.parametrize("name", [slow(name) if "vla" in name else name for name in EXPERIMENTS])
def test_every_experiment_runs_at_a_tiny_size(run, name):
    results = run(
        f"experiment={name}", *TINY[name].split(), *ONCE, "measure.steps=2", "measure.seconds=0.5"
    )
    assert len(results) > 1
    for result in results:
        assert result.values["status"] == "ok", result.values["reason"]
        for column in ["ratio", "peak_mib", "flops", *result.record.config["rules"]["columns"]]:
            assert result.values[column] is not None
    if name == "optimizers":
        rows = {result.labels["optimizer"]: result.values for result in results}
        assert [rows[o]["state_multiple"] for o in ("adamw", "lion", "sophia_g")] == [2, 1, 2]
        assert [o for o, row in rows.items() if "hessian_ms" in row] == ["sophia_g"]
        assert rows["lion"]["optimizer_ratio"] > 0
