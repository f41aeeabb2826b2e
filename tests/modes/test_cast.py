import json
import os

import pytest
import torch
from safetensors.torch import load_file
from smolvla_files import NEW, OLD, POST_STATISTICS, contents, copy_of, edit_tensors, reference

from mlbench.cli.asking import ask
from mlbench.core.errors import UserError
from mlbench.models.smolvla import SmolVLA, cast

WEIGHTS, BIAS = "model.safetensors", "model.state_proj.bias"


def run(source, destination, *options):
    assert ask(["cast", str(source), str(destination), *(options or ["--dtype", "fp16"])]) == 0
    return json.loads((destination / "cast.json").read_text())


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_copy_is_the_source_with_rounded_weights(tmp_path, capsys, name, dtype):
    source, copy = copy_of(NEW, tmp_path), tmp_path / "new folder/copy"
    before, weights = contents(source), load_file(source / WEIGHTS)
    report = run(source, copy, "--dtype", name)
    after = contents(copy)
    assert contents(source) == before
    assert {str(p) for p in after if after[p] != before.get(p)} == {WEIGHTS, "cast.json"}
    assert after.keys() > before.keys()
    rounded = {key: weight.to(dtype) for key, weight in weights.items()}
    torch.testing.assert_close(load_file(copy / WEIGHTS), rounded, rtol=0, atol=0)
    sizes = [(folder / WEIGHTS).stat().st_size for folder in (source, copy)]
    assert [report["bytes_before"], report["bytes_after"]] == sizes
    assert (report["converted"], report["left"]) == ({"fp32": len(weights)}, {})
    assert report["source_unchanged"]
    assert (copy / WEIGHTS).stat().st_mode == (copy / "config.json").stat().st_mode
    printed = capsys.readouterr().out
    assert f"{len(weights)} fp32" in printed and f"{sizes[1]:,}" in printed
    assert "already" not in printed
    observation, noise, expected = reference(NEW)
    actions = SmolVLA.from_pretrained(copy).predict(observation, noise)
    assert 1e-3 < (actions - expected["actions_10"]).abs().max() < 0.05


@pytest.mark.parametrize("everything", [False, True])
def test_the_old_layout_keeps_its_statistics_and_its_bf16_unless_asked(
    tmp_path, capsys, everything
):
    report = run(OLD, tmp_path / "copy", "--dtype", "fp16", *["--all"] * everything)
    before, after = load_file(OLD / WEIGHTS), load_file(tmp_path / "copy" / WEIGHTS)
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        stays = "normalize_" in key or (tensor.dtype == torch.bfloat16 and not everything)
        torch.testing.assert_close(after[key], tensor if stays else tensor.half(), rtol=0, atol=0)
    bf16 = {"bf16": len(before) - 20}
    assert report["converted"] == {"fp32": 14} | (bf16 if everything else {})
    assert report["left"] == ({} if everything else bf16)
    assert report["statistics"] == {"fp32": 6}
    printed = capsys.readouterr().out
    assert "already 16-bit" in printed
    assert ("--all" in printed) != everything


def test_links_become_files_and_hidden_folders_stay_behind(tmp_path):
    source = copy_of(NEW, tmp_path)
    for name in (WEIGHTS, "config.json", "vlm"):
        (source / name).symlink_to((source / name).rename(tmp_path / name))
    (source / ".git").mkdir()
    (source / ".git/HEAD").touch()
    run(source, tmp_path / "copy")
    assert not any(path.is_symlink() for path in (tmp_path / "copy").rglob("*"))
    assert (tmp_path / "copy/vlm/tokenizer.json").exists()
    assert not (tmp_path / "copy/.git").exists()


def refused(tmp_path, source, destination, message):
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message):
        run(source, destination)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(("value", "message"), [(-7e4, "70000.*overflow"), (torch.nan, "finite")])
def test_values_that_do_not_fit_are_refused(tmp_path, value, message):
    source = copy_of(NEW, tmp_path)
    edit_tensors(source / WEIGHTS, lambda tensors: tensors[BIAS][3].fill_(value))
    refused(tmp_path, source, tmp_path / "copy", f"{BIAS} .*{message}")


def test_wrong_destinations_are_refused(tmp_path):
    source = copy_of(NEW, tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "file").touch()
    refused(tmp_path, source, tmp_path / "empty", "exists")
    refused(tmp_path, source, source, "exists")
    refused(tmp_path, source, source / "a/b", "inside the source")
    refused(tmp_path, source, tmp_path / "link/copy", "inside the source")
    refused(tmp_path, source, tmp_path / "file/copy", "Cannot write")


@pytest.mark.parametrize("name", [WEIGHTS, POST_STATISTICS])
def test_a_truncated_source_is_refused(tmp_path, name):
    source = copy_of(NEW, tmp_path)
    os.truncate(source / name, 1000)
    refused(tmp_path, source, tmp_path / "copy", f"{name} is truncated")


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cast, "save_file", fail)
    refused(tmp_path, copy_of(NEW, tmp_path), tmp_path / "copy", "No space left")


def test_a_source_that_changes_meanwhile_is_noticed(tmp_path, monkeypatch):
    source, save = copy_of(NEW, tmp_path), cast.save_file

    def save_and_meddle(*arguments):
        save(*arguments)
        (source / "config.json").write_text("{}")

    monkeypatch.setattr(cast, "save_file", save_and_meddle)
    with pytest.raises(UserError, match=r"config\.json changed"):
        run(source, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [source]


def test_a_wrong_option_is_bad_input(tmp_path):
    with pytest.raises(UserError, match="invalid choice"):
        run(NEW, tmp_path / "copy", "--dtype", "int8")
