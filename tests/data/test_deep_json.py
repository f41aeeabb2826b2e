"""Every JSON file that mlbench reads is refused, by name, if it is nested too deeply."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from places import FIXTURES
from report_support import point, record_file, save
from smolvla_files import NEW, copy_of

from mlbench.core.errors import UserError
from mlbench.data.lerobot import Dataset
from mlbench.data.shallow_json import MAX_DEPTH, TooDeep, parse_json
from mlbench.models import hf
from mlbench.models.hf_source import read_config
from mlbench.models.smolvla import SmolVLA
from mlbench.results.reading import read_manifest, read_record

DATASETS = FIXTURES / "lerobot"
REFUSAL = "nested more than 100 levels"
# Python parses the first, and overflows only in what it then does with it.
DEPTHS = pytest.mark.parametrize("depth", [600, 200_000])


def nested(depth):
    return "[" * depth + "]" * depth


def deepen(path, depth):
    """Give the file's first object one more key."""
    path.write_text(path.read_text().replace("{", f'{{"deep": {nested(depth)}, ', 1))


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a":', "}")])
def test_the_limit_is_exact(start, end):
    text = start * MAX_DEPTH + '"[[[{{{"' + end * MAX_DEPTH
    assert parse_json(text) == json.loads(text)
    with pytest.raises(TooDeep):
        parse_json(start + text + end)


@DEPTHS
@pytest.mark.parametrize("name", ["info.json", "episodes.jsonl", "tasks.jsonl"])
def test_a_datasets_metadata(tmp_path, name, depth):
    root = shutil.copytree(DATASETS / "coded_v21", tmp_path / "data")
    deepen(root / "meta" / name, depth)
    with pytest.raises(UserError, match=f"{name}.*{REFUSAL}"):
        Dataset(root).observation(0, 0)


def test_the_json_inside_a_parquet_file_is_never_parsed(tmp_path):
    root = shutil.copytree(DATASETS / "coded_v30", tmp_path / "data")
    path = root / "meta/tasks.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata({"pandas": nested(200_000)}), path)
    clean = Dataset(DATASETS / "coded_v30")
    assert Dataset(root).observation(0, 0)["task"] == clean.observation(0, 0)["task"]


@DEPTHS
@pytest.mark.parametrize("name", ["config.json", "policy_preprocessor.json"])
def test_a_smolvla_checkpoint(tmp_path, name, depth):
    folder = copy_of(NEW, tmp_path)
    deepen(folder / name, depth)
    with pytest.raises(UserError, match=f"{name}.*{REFUSAL}"):
        SmolVLA.from_pretrained(folder)


@DEPTHS
def test_a_hugging_face_config(tmp_path, depth):
    (tmp_path / "config.json").write_text(f'{{"model_type": "gpt2", "deep": {nested(depth)}}}')
    with pytest.raises(UserError, match=f"config.json.*{REFUSAL}"):
        read_config(str(tmp_path))


def test_a_file_that_transformers_reads_for_us(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "model.safetensors.index.json").write_text(nested(200_000))
    with pytest.raises(UserError, match="nested too deeply"):
        hf.causal_lm(name=str(tmp_path), pretrained=True)


@DEPTHS
def test_a_record_and_a_manifest(tmp_path, depth):
    folder = save(tmp_path / "sweep", point({"n": 1}))
    deepen(record_file(folder, 0), depth)
    deepen(folder / "sweep.json", depth)
    with pytest.raises(UserError, match=f"result.json is damaged.*{REFUSAL}"):
        read_record(record_file(folder, 0))
    with pytest.raises(UserError, match=r"sweep\.json is another tool's, or is damaged"):
        read_manifest(folder)
