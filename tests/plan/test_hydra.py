"""Hydra's habits, each as Hydra documents it."""

import json
import os
from pathlib import Path

import hydra
import pytest
import yaml
from conftest import ONCE, custom
from hydra.core.global_hydra import GlobalHydra

import mlbench
from mlbench.api import make_request
from mlbench.core.errors import UserError
from mlbench.plan.config_tree import CONF, ConfigTree
from mlbench.plan.grammar import as_typed, parse
from mlbench.plan.grid import Grid
from mlbench.plan.request import ConfigFiles, Override, Request

GLOBAL = "# @package _global_\n"


def grid(*overrides, multirun=True, **files):
    return Grid(Request(list(overrides), multirun=multirun, files=ConfigFiles(**files)))


def configs(*overrides, **files):
    made = grid(*overrides, **files)
    return [made.compose(cell)[0] for cell in made.cells]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def shown(command):
    def shown(*words):
        done = command(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return shown


def test_nothing_private_of_hydras_is_used():
    sources = Path(mlbench.__file__).parent.rglob("*.py")
    assert not [path for path in sources if "hydra._internal" in path.read_text()]


@pytest.mark.parametrize(
    ("overrides", "folder"),
    [
        ("seed=3 hydra.sweep.dir=out/s${seed}", "out/s3"),
        ("hydra.run.dir=out/${seed} seed=3", "out/3"),
        ("+tag=a hydra.sweep.dir=${tag}/${hydra.job.name} hydra.job.name=b", "a/b"),
        (
            "seed=1,2 compile=true hydra.sweep.dir=${hydra.job.override_dirname}",
            "compile=true,seed=1,2",
        ),
        ("hydra.sweep.dir=${hydra:runtime.cwd}/out", "{cwd}/out"),
        ("precision=bf16 hydra.sweep.dir=${hydra:runtime.choices.precision}", "bf16"),
    ],
)
def test_the_folder_sees_the_overrides(overrides, folder):
    assert grid(*overrides.split()).output == Path(folder.format(cwd=os.getcwd()))


def test_now_is_one_moment_for_every_point():
    made = grid("seed=1,2,3", "+stamp=${now:%f}", "hydra.sweep.dir=${now:%f}")
    assert {made.compose(cell)[0]["stamp"] for cell in made.cells} == {str(made.output)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=1,2 hydra.sweep.dir=out/${seed}", "out/1 for one point and out/2 for another"),
        ("hydra.sweep.dir=b${sweep.batch_size}", "b128 for one point and b4 for another"),
        ("hydra.sweep.dir=a,b", "cannot be swept"),
        ("sweep.batch_size=sort(range(8,25,8),reverse=true)", "sweep.batch_size=24,16,8"),
        ("+sweep.n=" + "[" * 2000 + "]" * 2000, "more than 32 deep"),
        ("+n_latent=5", "Did you mean sweep.n_latent?"),
        ("+sead=5", "Did you mean seed?"),
        ("+sweeep.n_latent=5", "Did you mean sweep.n_latent?"),
        ("optimizer.betas.2=0.5", "no key optimizer.betas.2"),
        ("sweep=bptt_depth workload=lm_train", "a grid for workload=bptt"),
        ("sweep=bptt_depth,bptt_window", "one after another"),
        ("hydra.job.env_copy=[NO_SUCH_VARIABLE]", "NO_SUCH_VARIABLE"),
        ("hydra.searchpath=conf", "is a list"),
        ("+env.vars.A=[1]", "Give one value"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError) as refusal:
        grid(*overrides.split())
    assert message in str(refusal.value)


def test_a_sorted_range_that_stays_inside_its_range_is_swept():
    found = configs("seed=sort(range(1,4),reverse=true)")
    assert [config["seed"] for config in found] == [3, 2, 1]


def test_python_values_that_are_too_many_or_too_deep_are_refused_unlisted():
    deep = []
    deep.append(deep)
    for values, message in [(range(10**30), "limit is 1,000"), ([deep], "32 deep")]:
        with pytest.raises(UserError, match=message):
            make_request(dict, None, None, None, (), {"n": values})


@pytest.mark.parametrize("depth", [40, 300, 5000])
def test_a_deeply_nested_file_is_refused(here, depth):
    write("conf/experiment/deep.yaml", f"{GLOBAL}deep: {'[' * depth}{']' * depth}")
    with pytest.raises(UserError, match="deep"):
        grid("experiment=deep", dir="conf")


@pytest.mark.parametrize("top", ["", f"---\n{GLOBAL}", f"# mine\n{GLOBAL}", f"\ufeff{GLOBAL}"])
@pytest.mark.parametrize("body", ["seed: 7", "defaults: [{override /workload: lm_train}]"])
def test_an_experiment_gives_the_clean_files_config(here, top, body):
    write("conf/experiment/mine.yaml", top + body)
    write("conf/experiment/clean.yaml", GLOBAL + body)
    mine, clean = (grid(f"experiment={name}", dir="conf").configs for name in ("mine", "clean"))
    assert mine == clean != grid().configs


def test_searchpath_adds_a_folder_and_says_when_it_is_absent(here):
    write("conf/experiment/mine.yaml", f"{GLOBAL}seed: 7")
    made = grid("hydra.searchpath=[file://conf,file://typo]", "experiment=mine")
    assert made.configs[0]["seed"] == 7
    assert made.warnings == ["hydra.searchpath names file://typo, which does not exist."]


def test_a_primary_config_of_ones_own(here, shown):
    write("conf/config.yaml", "defaults: [mlbench, _self_]\nsweep: {batch_size: 128}\nseed: 7")
    write("conf/other.yaml", "defaults: [mlbench, _self_, {override workload: lm_train}]")
    write("conf/bare.yaml", "seed: 7")
    config = yaml.safe_load(shown("--config-path", "conf", "device=cpu", "--cfg", "job"))
    assert (config["seed"], config["sweep"]["batch_size"]) == (7, 128)  # not the CPU's default
    assert "LMTrain" in shown("-cd", "conf", "--config-name", "other", "--cfg", "job")
    with pytest.raises(UserError, match=r"defaults: \[mlbench, _self_\]"):
        grid(path="conf", name="bare")


@pytest.mark.parametrize("value", ["1,2", "'1,2'", "range(1,3)"])
def test_sweeper_params_on_the_command_line(value):
    found = configs(f"+hydra.sweeper.params.sweep.n_latent={value}")
    assert [config["sweep"]["n_latent"] for config in found] == [1, 2]


def test_a_stored_param_can_be_changed_or_dropped():
    words = ["hydra.sweeper.params.sweep.n_latent=3,4", "~hydra.sweeper.params.sweep.window"]
    assert len(grid("experiment=bptt", *words).cells) == 2


def test_deleting_and_merging():
    [config] = configs("~workload.data", "measure={seconds:3}", "+sweep.a={b:1}", "sweep.a.b=2")
    assert "data" not in config["workload"] and config["sweep"]["a"] == {"b": 2}
    assert config["measure"]["seconds"] == 3 and config["measure"]["timeout"] == 600


def test_a_key_added_at_the_top_can_feed_others():
    found = configs("+batch_size=2,3", "sweep.batch_size=${batch_size}")
    assert [config["sweep"]["batch_size"] for config in found] == [2, 3]


def test_long_precision_names_are_the_same_points():
    long, short = grid("precision=float16,bfloat16"), grid("precision=fp16,bf16")
    assert list(map(long.compose, long.cells)) == list(map(short.compose, short.cells))
    assert len(grid("precision=glob(*)").cells) == 7


@pytest.mark.parametrize("name", ConfigTree(ConfigFiles()).stored_sweeps())
def test_a_stored_grid_picks_its_workload(name):
    made = grid(f"sweep={name}", multirun=False)
    assert len(made.cells) > 1 and name.startswith(made.compose(made.cells[0])[1]["workload"])


def test_a_stored_grid_gets_the_devices_sizes_and_can_be_narrowed():
    made = grid("sweep=bptt_window", "sweep.window=1,2")
    assert len(made.cells) == 2
    assert list(map(as_typed, made.default_sizes(made.configs[0], True))) == ["sweep.batch_size=4"]


def test_help_lists_a_stored_grid_for_each_workload(shown):
    text = shown("--help", "all").partition("Stored grids")[2]
    assert all(f"  {file.stem}_" in text for file in CONF.glob("experiment/*.yaml"))


@pytest.mark.parametrize(
    "override",
    [
        "hydra.job.chdir=true",
        "hydra.job.name=mine",
        "hydra.sweep.subdir=x",
        "hydra.verbose=true",
        "hydra/job_logging=disabled",
        "hydra.sweeper.max_batch_size=2",
        "+hydra.callbacks.mine._target_=a.B",
    ],
)
def test_a_setting_with_no_effect_gets_a_warning(override):
    [warning] = grid(override).warnings
    assert " has no effect: " in warning
    assert warning.split()[0].removeprefix("hydra.") in override


def test_settings_that_hold_get_none():
    words = ["hydra.job.chdir=false", "hydra.job.name=a", "hydra.sweep.dir=${hydra.job.name}"]
    assert grid(*words, "experiment=bptt").warnings == []


def test_cfg_shows_what_will_run_or_what_depends_on_the_device(shown):
    unknown = shown("workload=lm_train", "seed=1,2", "--cfg", "job")
    assert "first of 2 points" in unknown and "On a GPU, these defaults apply too: prec" in unknown
    known = shown("workload=lm_train", "device=cpu", "--cfg")
    assert "#" not in known and yaml.safe_load(known)["sweep"]["seq_len"] == 32


def test_cfg_parts_packages_and_resolving(shown):
    words = ["seed=${sweep.n_latent}", "hydra.sweep.dir=s${seed}", "--cfg"]
    assert yaml.safe_load(shown(*words, "job"))["seed"] == "${sweep.n_latent}"
    assert shown(*words, "job", "--resolve", "--package", "seed") == "5\n"
    assert list(yaml.safe_load(shown(*words, "hydra"))) == ["hydra"]
    whole = yaml.safe_load(shown(*words, "all", "--resolve"))
    assert (whole["seed"], whole["hydra"]["sweep"]["dir"]) == (5, "s5")


def test_numbers_are_set_as_hydra_sets_them():
    words = ["optimizer.betas.0=0.8", "+tag=1e-3", "sweep.window=${seed}", "seed=2", "+sweep.a.b=3"]
    made = grid(*words)
    ours, hydras = dict(made.whole), dict(made.tree.compose(words))
    assert {**ours, "hydra": None} == {**hydras, "hydra": None} and ours["sweep"]["window"] == 2


def test_hydras_own_flags(shown, monkeypatch):
    assert f"mlbench {mlbench.__version__}" in shown("--version")
    monkeypatch.setenv("COMP_LINE", "mlbench workload=vla_")
    assert shown("-sc", "query=bash").split() == ["workload=vla_infer", "workload=vla_train"]
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_info_and_hydra_help(cli):
    """In a process of their own, since Hydra prints them by reconfiguring logging."""
    assert "workload/lm_train" in cli("workload=lm_train", "seed=1,2", "--info", "defaults").stdout
    assert "--shell-completion" in cli("--hydra-help").stdout


def test_a_program_that_uses_hydra_keeps_its_own(here):
    write("theirs/config.yaml", "a: 1")
    with hydra.initialize_config_dir(str(Path("theirs").absolute()), "theirs", version_base="1.3"):
        grid("+tag=${hydra:job.name}")
        config = hydra.compose("config", return_hydra_config=True)
    assert (config.a, config.hydra.job.name) == (1, "theirs")
    assert not GlobalHydra.instance().is_initialized()


@pytest.mark.parametrize("value", ["a b", "it's", "1", "a\\", 1e-9, None, [1, "x,y"], {"a": True}])
def test_a_python_value_is_written_as_hydra_reads_it(value):
    assert parse(as_typed(Override("key", value)))[0].value == value


def test_labels_and_list_indices_are_columns(run):
    words = ["workload=optimizers", "model=decoder_tiny", "sweep.batch_size=1", "sweep.seq_len=4"]
    [result] = run(*words, "optimizer.betas.0=0.8", "+tag=before", "+status=draft", *ONCE)
    assert result.record.config["optimizer"]["betas"][0] == 0.8
    expected = {"betas.0": 0.8, "tag": "before", "label.status": "draft"}
    assert expected.items() <= result.labels.items() and result.values["status"] == "ok"


def test_a_label_named_as_an_argument_is_refused(run):
    with pytest.raises(UserError, match=r"Did you mean \+sweep.samples"):
        run(*custom("Spin"), "+samples=3")


@pytest.mark.slow
def test_env_set_reaches_the_import_of_torch_and_the_saved_config_runs_again(shown):
    write(
        "threads.py",
        "import torch\nclass W:\n    def step(self): pass\n"
        "    def facts(self): return {'seen': torch.get_num_threads()}",
    )
    words = ["workload=custom", "workload._target_=threads.W", "+tag='\\${x}'", *ONCE]
    words += ["device.threads=null", "+hydra.job.env_set.OMP_NUM_THREADS=1"]
    shown(*words, "hydra.run.dir=first")
    [saved] = Path("first").glob("*/.hydra")
    assert "+env.vars.OMP_NUM_THREADS=1" in yaml.safe_load((saved / "overrides.yaml").read_text())
    shown("--config-path", saved, "hydra.run.dir=again")
    [row] = mlbench.load("first").to_dict("records")
    assert (row["seen"], row["OMP_NUM_THREADS"], row["tag"]) == (1, 1, "${x}")
    first, again = (
        json.loads(next(Path(f).glob("*/result.json")).read_text()) for f in ("first", "again")
    )
    assert first["id"] == again["id"]
