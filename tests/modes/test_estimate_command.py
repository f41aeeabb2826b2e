"""`estimate` on fake workers, whose peak is `sweep.mib`: its verdicts, folder and report."""

import contextlib
import io
import json

import pandas as pd
import pytest
from conftest import FAKE
from report_support import point, save

import mlbench
from mlbench.core import protocol
from mlbench.core.device_kinds import KINDS, MIB
from mlbench.core.errors import UserError
from mlbench.core.protocol import Card, Flops, Parameters, Prediction, SourceFile
from mlbench.report import plots
from mlbench.results.predictions import WORST_SHORTFALL, fits
from mlbench.run import session

GIB = 2**30
SIZES = "+sweep.mib=4096,8192,20480,24064"  # in 24 GiB: yes, yes, close, no


@pytest.fixture
def estimate(fake, command, monkeypatch):
    monkeypatch.setattr(session, "Launcher", lambda: contextlib.nullcontext(fake))

    def estimate(*overrides, folder="out"):
        done = command("estimate", *FAKE, *overrides, f"hydra.sweep.dir={folder}", "-m")
        done.said = " ".join(done.stdout.split())
        return done

    return estimate


def predictions(fake):
    return [command for _, command in fake.log if isinstance(command, protocol.Predict)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prediction(peak, startup=0):
    return Prediction(int(peak), {}, int(startup), Parameters(), Flops(None))


def test_yes_survives_the_worst_shortfall_with_the_pool_and_the_context():
    truth_that_just_fits = 23 * GIB / 1.1
    edge = truth_that_just_fits * (1 - WORST_SHORTFALL)
    peaks = [edge - MIB, edge + MIB, 23 * GIB, 23 * GIB + 1]
    found = [fits(prediction(peak), KINDS["cuda"], 24 * GIB) for peak in peaks]
    assert found == ["yes", "close", "close", "no"]


def test_a_cpu_has_no_context_but_its_limit_is_on_the_whole_process():
    assert fits(prediction(23.5 * GIB), KINDS["cpu"], 24 * GIB) == "close"
    # A bptt worker whose tensors peaked at 179 MiB added 292 MiB.
    assert fits(prediction(179 * MIB), KINDS["cpu"], 290 * MIB) == "close"


def test_the_build_must_fit_too(estimate):
    done = estimate("device=cuda", "+sweep.startup_mib=30720", "measure.memory_gib=24")
    assert "does not fit in 24 GiB, with a predicted peak of 8 MiB (30 GiB as it" in done.said


def test_cuda_needs_no_card_and_the_answer_is_the_largest_that_fits(estimate, fake):
    done = estimate("device=cuda", SIZES, "measure.memory_gib=24")
    assert done.returncode == 0
    assert "mib tried that fits in 24 GiB is 8192, with a predicted peak of 8 GiB" in done.said
    assert "Close: mib=20480." in done.said
    rows = mlbench.load("out")
    assert list(rows.fits) == ["yes", "yes", "close", "no"]
    assert list(rows.predicted_peak_mib) == [4096, 8192, 20480, 24064]
    assert list(rows.predicted_activations_mib + rows.predicted_weights_mib) == list(rows.mib)
    assert (set(rows.params), set(rows.flops), set(rows.device)) == ({2**18}, {2e9}, {"cuda"})
    assert not any(isinstance(command, protocol.Configure) for _, command in fake.log)
    assert not fake.alive()


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        (["+sweep.mib=30720,40960"], "No mib tried fits in 24 GiB."),
        (["+sweep.mib=16,8"], "The largest mib tried that fits in 24 GiB is 16,"),
        (["+sweep.mib=20480,40960"], "No mib tried is sure to fit in 24 GiB. Close:"),
        (
            ["+sweep.mib=8,40960", "+tag=a,b"],
            "With tag=b, the largest mib tried that fits in 24 GiB is 8",
        ),
        (["+sweep.mib=8.5,40960.5"], "Fits in 24 GiB: mib=8.5. Does not fit in 24 GiB: mib=40960"),
        (["+sweep.idle=1,2"], "Fits in 24 GiB: idle=1, idle=2."),
    ],
)
def test_closing_sentences(estimate, overrides, sentence):
    assert sentence in estimate("device=cuda", "measure.memory_gib=24", *overrides).said


def test_gpu_default_sizes_apply_and_no_baseline_is_added(estimate, command, fake):
    command("estimate", "workload=bptt", "device=cuda", "sweep.n_latent=5", "hydra.run.dir=gpu")
    command("estimate", "workload=bptt", "device=cpu", "sweep.n_latent=5", "hydra.run.dir=cpu")
    gpu, cpu = (asked.config for asked in predictions(fake))
    assert gpu["sweep"]["n_latent"] == cpu["sweep"]["n_latent"] == 5
    assert gpu["sweep"]["batch_size"] > cpu["sweep"]["batch_size"]


def test_with_no_limit_fits_is_null_with_a_reason(estimate):
    assert "With margins, it fits in" in estimate("device=cuda", SIZES).said
    rows = mlbench.load("out")
    assert rows.fits.isna().all()
    assert rows.fits_reason.str.contains("device.card").all()


def test_the_limit_is_the_real_card_unless_one_is_given(estimate, fake):
    fake.cards = [Card("T4", "uuid", 16 * GIB, ["bf16", "tf32"])]
    assert "The limit is 16 GiB, the memory of this machine's T4." in estimate(SIZES).said
    assert list(mlbench.load("out").fits) == ["yes", "yes", "no", "no"]
    estimate(SIZES, "measure.memory_gib=80", folder="larger")
    assert set(mlbench.load("larger").fits) == {"yes"}


def test_a_step_that_cannot_be_predicted_has_no_figure(estimate, fake):
    fake.fail_when(lambda _, command: isinstance(command, protocol.Predict), "skipped")
    done = estimate("device=cuda", "measure.memory_gib=24")
    assert (done.returncode, "No point was predicted: 1 skipped." in done.said) == (0, True)
    [row] = mlbench.load("out").itertuples()
    assert (row.reason, pd.isna(row.predicted_peak_mib), row.fits) == ("planted", True, None)


def test_this_machine_running_out_is_not_the_points_oom(estimate, fake):
    fake.fail_when(lambda _, command: isinstance(command, protocol.Predict), "oom")
    assert estimate("device=cuda").returncode == 1
    assert list(mlbench.load("out").status) == ["error"]


def test_resume_predicts_only_what_is_missing_and_takes_a_new_limit(estimate, command, fake):
    def interrupt(worker, asked):
        if len(predictions(fake)) == 3:
            raise KeyboardInterrupt

    fake.before = interrupt
    assert estimate("device=cuda", SIZES, "measure.memory_gib=24").returncode == 130
    assert list(mlbench.load("out").status) == ["ok", "ok", "interrupted", "interrupted"]
    fake.heal()
    assert command("resume", "out", "measure.memory_gib=8").returncode == 0
    assert len(predictions(fake)) == 5
    assert list(mlbench.load("out").fits) == ["yes", "no", "no", "no"]


def test_another_torch_predicts_again_and_changed_code_is_refused(estimate, fake):
    fake.imports = {"fake": SourceFile("fake.py", "a")}
    estimate()
    fake.torch = "2.14.0"
    estimate()
    assert len(predictions(fake)) == 2
    fake.imports = {"fake": SourceFile("fake.py", "b")}
    assert "has changed" in estimate().stderr


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(("first", "second"), [([], ["estimate"]), (["estimate"], [])])
def test_predictions_and_measurements_never_share_a_folder(
    estimate, command, tmp_path, first, second, has_manifest
):
    arguments = [*FAKE, "hydra.run.dir=out"]
    assert command(*first, *arguments).returncode == 0
    if not has_manifest:
        for name in ("sweep.json", "summary.csv", "report.html", ".mlbench.lock"):
            (tmp_path / "out" / name).unlink(missing_ok=True)
    before = files(tmp_path / "out")
    refused = command(*second, *arguments)
    assert (refused.returncode, "never share a folder" in refused.stderr) == (2, True)
    assert files(tmp_path / "out") == before


def test_read_together_each_figure_keeps_its_own_column(estimate, command, tmp_path):
    estimate("+sweep.mib=8,16", "measure.memory_gib=1", folder="all/predicted")
    command(*FAKE, "+sweep.mib=8,16", "hydra.sweep.dir=all/measured", "-m")
    tables = [
        mlbench.load("all"),
        pd.read_csv(io.StringIO(command("report", "all", "--format", "csv").stdout)),
        pd.DataFrame(json.loads(command("report", "all", "--format", "json").stdout)),
    ]
    for rows in tables:
        predicted, measured = rows[rows.sweep == "predicted"], rows[rows.sweep == "measured"]
        assert list(predicted.predicted_peak_mib) == list(measured.peak_mib) == [8, 16]
        assert (set(predicted.predicted), set(measured.predicted)) == ({True}, {False})
        sizes = ["peak_mib", "startup_peak_mib", "step_ms", "ratio", "memory_ratio", "verdict"]
        assert predicted[sizes].isna().all(axis=None)
        assert measured[["predicted_peak_mib", "fits"]].isna().all(axis=None)
    for kind in ("text", "md"):
        printed = command("report", "all/predicted", "--format", kind).stdout
        assert "predicted peak" in printed
        assert "The limit is 1 GiB" in printed
        assert "step ms" not in printed
    command("report", "all", "--output", "both.html")
    page = (tmp_path / "both.html").read_text()
    assert page.count("A plot: Predicted memory") == page.count("A plot: Time and memory") == 1
    assert "could not be shown" not in page


@pytest.mark.parametrize("flag", ["--max-ratio", "--max-memory-ratio"])
def test_a_gate_never_passes_on_predictions(estimate, command, flag):
    estimate("+sweep.mib=8,16", "measure.memory_gib=1")
    gated = command("report", "out", flag, "100")
    assert (gated.returncode, "undecided: it holds predictions" in gated.stdout) == (3, True)


def test_the_plot_stacks_the_parts_and_draws_the_limit(estimate):
    estimate("device=cuda", "+sweep.mib=4096,8192", "measure.memory_gib=24")
    axes = plots.predicted_memory("out").axes[0]
    *parts, limit = axes.collections
    assert [path.vertices[:, 0].max() for path in parts[-1].get_paths()] == [4, 8]
    assert {x for line in limit.get_segments() for x, _ in line} == {24}
    assert axes.get_xlim()[1] > 24
    with pytest.raises(UserError, match="no point was measured"):
        plots.costs("out")


def test_a_fact_or_a_key_named_fits_stays_apart_from_the_verdict(estimate, tmp_path):
    estimate("measure.memory_gib=1", folder="all/predicted")
    save(tmp_path / "all/measured", point({}) | {"facts": {"fits": 3}})
    rows = mlbench.load("all").set_index("sweep")
    assert (rows.fits.dropna().to_dict(), rows["fact.fits"]["measured"]) == (
        {"predicted": "yes"},
        3,
    )
    estimate("+sweep.fits=7", "measure.memory_gib=1")
    assert mlbench.load("out")[["sweep.fits", "fits"]].to_numpy().tolist() == [[7, "yes"]]


def test_a_real_worker_predicts_a_users_class(server, command, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "Launcher", lambda: contextlib.nullcontext(server))
    (tmp_path / "huge.py").write_text(
        "import torch\n"
        "class Step:\n"
        "    def __init__(self, device, gib):\n"
        "        self.x = torch.zeros(gib * 2**28, device=device)\n"
        "    def step(self):\n"
        "        return self.x + 1\n"
    )
    workload = ["workload=custom", "workload._target_=huge.Step", "+sweep.gib=16,64"]
    command("estimate", *workload, "device=cuda", "measure.memory_gib=80", "-m")
    rows = mlbench.load("outputs")
    assert list(rows.predicted_peak_mib / 1024) == pytest.approx([32, 128], rel=0.01)
    assert list(rows.fits) == ["yes", "no"]


@pytest.mark.parametrize(
    ("key", "said"), [("compile=true", "compile=false"), ("device=mps", "mps")]
)
def test_what_only_a_measurement_can_tell_is_skipped(command, key, said):
    subject = ["workload=custom", "workload._target_=predicted_subjects.Classifier"]
    assert command("estimate", *subject, key, "hydra.sweep.dir=out").returncode == 0
    [row] = mlbench.load("out").itertuples()
    assert row.status == "skipped" and said in row.reason
