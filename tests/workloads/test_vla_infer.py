import contextlib
import functools
import shutil
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from places import FIXTURES, ROOT, SHARED
from smolvla_files import (
    NEW,
    OLD,
    OPTIONS,
    POST_STATISTICS,
    configure,
    configure_step,
    contents,
    copy_of,
    edit_json,
    edit_tensors,
)
from training_support import built_from

from mlbench.cli.asking import ask
from mlbench.core import phases
from mlbench.core.errors import UserError
from mlbench.data.lerobot import Dataset
from mlbench.models.smolvla import SmolVLA
from mlbench.worker.setup import preflight
from mlbench.workloads.vla_infer import ActionDrift, VLAInfer

CPU = torch.device("cpu")
CODED = FIXTURES / "lerobot/coded_v30"
GR00T = SHARED / "data/lerobot/gr00t_picknplace_v20"
FRONT, WRIST = "observation.images.front", "observation.images.wrist"
CAMERA1, CAMERA2 = "observation.images.camera1", "observation.images.camera2"
RECORDED = {"checkpoint": NEW, "dataset": CODED, "cameras": ["front", "wrist"]}


@functools.cache
def composed(*overrides):
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        return compose("config", list(overrides))


def settings(precision="fp32", model="smolvla_tiny", **values):
    """A point's config. Each value goes to the group that has its key."""
    config = composed("workload=vla_infer", f"model={model}", f"precision={precision}")
    config = OmegaConf.to_container(config, resolve=True)
    for key, value in values.items():
        [group] = [
            g for g in (config, *map(config.get, ("model", "workload", "sweep"))) if key in g
        ]
        group[key] = str(value) if isinstance(value, Path) else value
    return config


def make(**values):
    return built_from(settings(**values))


def check(**values):
    return preflight(VLAInfer, settings(**values))


def drift(workload, baseline):
    return workload.drift(workload.output(), baseline.output())


def test_the_output_is_the_policys_answer_to_those_frames():
    workload = make(**RECORDED | {"cameras": ["wrist", FRONT]}, episode=1, num_steps=4)
    policy, expected = SmolVLA.from_pretrained(NEW), []
    for frame in (0, 5, 11, 16):
        seen = Dataset(CODED).observation(1, frame)
        seen |= {CAMERA1: seen[WRIST], CAMERA2: seen[FRONT]}
        expected.append(policy.predict(seen, workload.noise_for(frame), 4))
    assert torch.equal(workload.output(), torch.cat(expected))
    assert workload.notes() == [
        "episode 1, frames 0, 5, 11, 16",
        "cameras: wrist as camera1, front as camera2",
    ]


def test_each_frame_has_its_own_noise_whatever_else_is_compared():
    both, alone = make(**RECORDED, frames=[3, 20]), make(**RECORDED, frames=[20])
    assert torch.equal(both.output()[1], alone.output()[0])
    assert torch.equal(both.noise, both.noise_for(3))
    draws = torch.stack([both.noise_for(frame).flatten() for frame in (3, 4, 20)])
    assert torch.allclose(draws.cov(), torch.eye(3), atol=0.2)
    assert not torch.equal(both.noise, make(**RECORDED, frames=[3], seed=1).noise)


@pytest.mark.parametrize("values", [RECORDED, {"checkpoint": OLD}, {}], ids=["data", "old", "none"])
def test_a_twin_drifts_by_exactly_zero(values):
    stepped = make(**values, frames=2)
    stepped.step()
    found = drift(stepped, make(**values, frames=2))
    assert (found["joint_mae"], found["joint_max"], found["gripper_mismatch"]) == (0, 0, 0)
    assert found["finite"] is True


def test_a_planted_offset_is_recovered_over_the_executed_steps(tmp_path):
    original = copy_of(NEW, tmp_path)
    configure(original, n_action_steps=10)
    shifted = copy_of(original, tmp_path / "shifted")
    offset = torch.tensor([0, 3, 0, -1.5, 0, 0, 0.6])
    edit_tensors(shifted / POST_STATISTICS, lambda tensors: tensors["action.mean"].add_(offset))
    pair = [make(**RECORDED | {"checkpoint": c}, frames=[3, 20]) for c in (shifted, original)]
    found = drift(*pair)
    errors = {"joint_mae": pytest.approx(0.75, 1e-5), "joint_max": pytest.approx(3, 1e-5)}
    assert found == errors | {
        "gripper_mismatch": 20,
        "compared_steps": 20,
        "finite": True,
        "per_frame": [
            errors | {"frame": f, "gripper_mismatch": 10, "compared_steps": 10, "finite": True}
            for f in (3, 20)
        ],
    }


@pytest.mark.parametrize(
    ("gripper", "threshold", "figures"),
    [
        ([-1], 0.5, (1.25, 4, 0)),
        (2, 0.25, (1.25, 4, 1)),
        ([0, 2], 0.25, (0.5, 1, 1)),
        ("none", 0.5, (5.5 / 6, 4, None)),
        ([0, 1, 2], 0.5, (None, None, 2)),
    ],
)
def test_the_gripper_is_counted_apart_from_the_joints(gripper, threshold, figures):
    actions = torch.tensor([[[-4, 0, 0.5], [0, 1, 0]]])
    found = ActionDrift(3, gripper, threshold).compare(actions, torch.zeros(1, 2, 3), [0])
    for name, figure in zip(("joint_mae", "joint_max", "gripper_mismatch"), figures, strict=True):
        assert found[name] == figure
        assert (f"{name}_reason" in found) == (figure is None)


def test_actions_that_are_not_finite_have_no_error():
    actions = torch.tensor([[[1, torch.nan]], [[1, 0]]])
    found = ActionDrift(2, [-1], 0.5).compare(actions, torch.zeros(2, 1, 2), [0, 1])
    assert (found["finite"], found["joint_mae"], found["gripper_mismatch"]) == (False, None, None)
    assert [frame["joint_mae"] for frame in found["per_frame"]] == [None, 1]


@pytest.mark.parametrize(
    ("precision", "dtypes"),
    [("stored", "bf16+fp32"), ("fp16_weights", "fp16"), ("bf16_weights", "bf16"), ("bf16", "fp32")],
)
def test_each_precision_holds_its_dtypes_and_drifts_a_little(precision, dtypes):
    workload = make(checkpoint=OLD, frames=1, precision=precision)
    assert workload.facts()["weight_dtypes"] == dtypes
    assert 0 < drift(workload, make(checkpoint=OLD, frames=1))["joint_max"] < 0.1


def test_a_cast_copy_drifts_a_little_from_its_original(tmp_path):
    ask(["cast", str(NEW), str(tmp_path / "copy"), "--dtype", "fp16"])
    copy = make(checkpoint=tmp_path / "copy", precision="stored", frames=1)
    original = make(checkpoint=NEW, precision="stored", frames=1)
    assert copy.facts()["weight_mib"] == original.facts()["weight_mib"] / 2
    assert 0 < drift(copy, original)["joint_max"] < 0.05


def test_a_step_has_three_phases_and_the_steps_asked_for(monkeypatch):
    events = []
    monkeypatch.setattr(phases, "listener", lambda n, _: contextlib.nullcontext(events.append(n)))
    workload = make(num_steps=3)
    workload.model.network.action_out_proj.register_forward_hook(lambda *_: events.append("step"))
    workload.step()
    assert events == ["vision", "prefix", "denoise", "step", "step", "step"]
    assert "not a real policy's" in workload.notes()[0]


def test_check_resolves_the_checkpoints_step_count():
    assert check(checkpoint=OPTIONS) == {"num_steps": 3}
    assert check(checkpoint=OPTIONS, num_steps=7) == {"num_steps": 7}
    assert check(model="smolvla") == {"num_steps": 10}


@pytest.mark.parametrize("spoiled", ["checkpoint/config.json", "data/meta/info.json"])
def test_the_users_files_are_only_read_and_a_change_is_noticed(tmp_path, spoiled):
    own = {"checkpoint": copy_of(NEW, tmp_path), "dataset": tmp_path / "data"}
    shutil.copytree(CODED, own["dataset"])
    before = contents(tmp_path)
    workload = make(**RECORDED | own, num_steps=2, precision="bf16_weights")
    workload.output()
    assert contents(tmp_path) == before
    assert workload.facts()["source_unchanged"] is True and not workload.warnings()
    (tmp_path / spoiled).write_bytes(before[Path(spoiled)] + b"\n")
    assert workload.facts()["source_unchanged"] is False
    assert spoiled in workload.warnings()[0]


def test_the_checkpoints_map_matches_the_cameras(tmp_path):
    folder = copy_of(NEW, tmp_path)
    values = {"checkpoint": folder, "dataset": CODED}
    configure_step(folder, 0, rename_map={FRONT: CAMERA2, WRIST: CAMERA1})
    assert "cameras: wrist as camera1, front as camera2" in make(**values).notes()
    configure_step(folder, 0, rename_map={WRIST: CAMERA1})
    assert "cameras: wrist as camera1; the policy runs without camera2" in make(**values).notes()
    configure_step(folder, 0, rename_map={WRIST: CAMERA1, "observation.images.top": CAMERA2})
    with pytest.raises(UserError, match=r"expects .*wrist, .*top, and the dataset has .*front"):
        check(**values)


def test_the_task_is_the_datasets_unless_given():
    def tokens(**values):
        return make(**RECORDED, **values).inputs.tokens

    assert torch.equal(tokens(task="Open the drawer"), tokens(episode=1))
    assert not torch.equal(tokens(), tokens(episode=1))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"frames": [0, 24]}, "24, past the end.*0 to 23"),
        ({"frames": 0}, "workload.frames is 0"),
        ({"episode": 4}, "episode 4"),
        ({"cameras": None}, r"workload.cameras=\[front,wrist\]"),
        ({"cameras": ["front", "astra"]}, "has astra, but the dataset's cameras"),
        ({"cameras": ["front", FRONT]}, "twice"),
        ({"gripper": [7]}, "dimensions are 0 to 6"),
        ({"gripper_threshold": -1}, "gripper_threshold"),
        ({"num_steps": 0}, "sweep.num_steps is 0"),
        ({"state_dim": 8}, "from 1 to 7"),
        ({"task": ["a", "b"]}, "workload.task"),
        ({"dataset": None, "episode": 1}, "no effect"),
        ({"checkpoint": None, "vlm": NEW}, "no effect"),
        ({"model": "tinyvla_tiny"}, "needs a SmolVLA"),
    ],
)
def test_bad_input_is_refused_before_measuring(values, message):
    with pytest.raises(UserError, match=message):
        check(**values if "model" in values else RECORDED | values)


@pytest.mark.skipif(not GR00T.exists(), reason="the public GR00T sample is absent")
def test_a_wider_robot_runs_once_its_state_is_cut():
    values = {"checkpoint": NEW, "dataset": GR00T, "cameras": ["ego_view"], "frames": 2}
    with pytest.raises(UserError, match=r"44 wide.*statistics are 7.*model\.state_dim=7"):
        check(**values)
    workload = make(**values, state_dim=7)
    assert workload.output().isfinite().all()
    assert "model.state_dim" in workload.notes()[0]


def test_the_count_of_compared_steps_is_a_column_that_is_not_shown():
    workload = make()
    hidden = {name for name, style in workload.column_styles.items() if not style.shown}
    assert hidden == {"compared_steps"} < drift(workload, workload).keys()
    assert workload.column_styles["gripper_mismatch"].out_of == "compared_steps"


def test_a_depth_map_is_never_fed_in_as_colour(tmp_path):
    dataset = shutil.copytree(CODED, tmp_path / "dataset")
    depth = {"info": {"is_depth_map": True}}
    edit_json(dataset / "meta/info.json", lambda info: info["features"][FRONT].update(depth))
    assert any(
        note.startswith("cameras: wrist as camera1;") for note in make(dataset=dataset).notes()
    )
    with pytest.raises(UserError, match=r"Depth maps \(front\) are not read as colour"):
        check(dataset=dataset, cameras=["front"])


def test_the_video_of_an_unused_camera_may_be_missing(tmp_path):
    dataset = shutil.copytree(CODED, tmp_path / "dataset")
    (dataset / f"videos/{FRONT}/chunk-000/file-000.mp4").unlink()
    partial, whole = (make(dataset=d, cameras=["wrist"], frames=1) for d in (dataset, CODED))
    assert torch.equal(partial.output(), whole.output())
    with pytest.raises(UserError, match="is missing"):
        check(dataset=dataset, cameras=["front"])


@pytest.mark.parametrize(
    ("key", "advice"), [("compile_model", "compile=max-autotune"), ("use_amp", "precision=fp16")]
)
def test_the_heading_says_what_the_checkpoint_asks_for(tmp_path, key, advice):
    checkpoint = copy_of(NEW, tmp_path)
    configure(checkpoint, **{"compile_model": False, "use_amp": False, key: True})
    [note] = [note for note in make(checkpoint=checkpoint).notes() if "asks for" in note]
    assert key in note and advice in note
