"""A dataset's or a model's JSON file is refused, by name, if it is too deep to parse."""

import shutil

import pyarrow.parquet as pq
import pytest
from places import FIXTURES
from smolvla_files import NEW, copy_of

from mlbench.core.errors import UserError
from mlbench.data.lerobot import Dataset
from mlbench.models import hf
from mlbench.models.hf_source import read_config
from mlbench.models.smolvla import SmolVLA

DATASETS = FIXTURES / "lerobot"
REFUSAL = "recursion"
DEEP = "[" * 200_000 + "]" * 200_000


def deepen(path):
    """Give the file's first object one more key."""
    path.write_text(path.read_text().replace("{", f'{{"deep": {DEEP}, ', 1))


@pytest.mark.parametrize("name", ["info.json", "episodes.jsonl", "tasks.jsonl"])
def test_a_datasets_metadata(tmp_path, name):
    root = shutil.copytree(DATASETS / "coded_v21", tmp_path / "data")
    deepen(root / "meta" / name)
    with pytest.raises(UserError, match=f"{name}.*{REFUSAL}"):
        Dataset(root).observation(0, 0)


def test_the_json_inside_a_parquet_file_is_never_parsed(tmp_path):
    root = shutil.copytree(DATASETS / "coded_v30", tmp_path / "data")
    path = root / "meta/tasks.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata({"pandas": DEEP}), path)
    clean = Dataset(DATASETS / "coded_v30")
    assert Dataset(root).observation(0, 0)["task"] == clean.observation(0, 0)["task"]


@pytest.mark.parametrize("name", ["config.json", "policy_preprocessor.json"])
def test_a_smolvla_checkpoint(tmp_path, name):
    folder = copy_of(NEW, tmp_path)
    deepen(folder / name)
    with pytest.raises(UserError, match=f"{name}.*{REFUSAL}"):
        SmolVLA.from_pretrained(folder)


def test_a_hugging_face_config(tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "gpt2", "deep": {DEEP}}}')
    with pytest.raises(UserError, match=f"config.json.*{REFUSAL}"):
        read_config(str(tmp_path))


def test_an_index_of_shards(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "model.safetensors.index.json").write_text(DEEP)
    with pytest.raises(UserError, match=r"index\.json is truncated or damaged"):
        hf.causal_lm(name=str(tmp_path), pretrained=True)
