"""New values in a script's own YAML or JSON file."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mlbench.core.errors import UserError
from mlbench.plan.config_file import edited_text

FILE = """\
# @package _global_
model:
  depth: &depth 2  # é
  widths:
  - 8
  - {inner: 16}
  # the rest
  notes: |
    long
  empty:
copy: *depth
lr: 1e-3
"""


@pytest.fixture(scope="module")
def edit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def edit(content, values, name="small.yaml"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return edited_text(folder / name, name, values)

    return edit


@pytest.mark.parametrize(
    "saved", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_only_the_value_changes(edit, saved):
    text = edit(saved(FILE), {"model": {"depth": 4}}).replace("\r", "")
    assert text == FILE.replace("&depth 2", "&depth 4")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(SCALARS | st.lists(SCALARS), st.sampled_from(["widths", "notes", "empty"]))
def test_any_value_reads_back_and_leaves_the_rest(edit, value, key):
    expected = yaml.safe_load(FILE)
    expected["model"][key] = value
    assert yaml.safe_load(edit(FILE, {"model": {key: value}})) == expected
    as_json = json.dumps(yaml.safe_load(FILE), indent="\t")
    assert json.loads(edit(as_json, {"model": {key: value}}, "small.json")) == expected


def test_a_number_names_an_item_of_a_list(edit):
    text = edit(FILE, {"model": {"widths": {"0": 3, "1": {"inner": "a, b"}}}})
    assert yaml.safe_load(text)["model"]["widths"] == [3, {"inner": "a, b"}]


@pytest.mark.parametrize(
    ("content", "name", "values", "said"),
    [
        (FILE, "a.yaml", {"model": {"dept": 1}}, "no key model.dept.*config.model.depth"),
        ('{"depth": 1}', "a.json", {"model": {"depth": 1}}, "no key model.depth"),
        ("", "a.yaml", {"depth": 1}, "no key depth"),
        (FILE, "a.yaml", {"copy": 1}, "an alias of a value on line 3"),
        ("a: [", "a.yaml", {"a": 1}, "not one YAML or JSON document"),
        ("a: 1".encode("utf-16"), "a.yaml", {"a": 1}, "in UTF-8"),
    ],
)
def test_what_cannot_be_replaced_is_refused(edit, content, name, values, said):
    with pytest.raises(UserError, match=said):
        edit(content, values, name)
