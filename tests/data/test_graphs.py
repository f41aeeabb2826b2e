import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import FIXTURES, SHARED
from safetensors.torch import load_file

from mlbench.core.errors import UserError
from mlbench.data import files
from mlbench.data.graphs import Graph, Vocabulary, make_batch, read_graphs, star

TINY = FIXTURES / "coconut_tiny"
PROSQA = SHARED / "data/prosqa/prosqa_test_graph_first200.json"
RECORDS = json.loads((TINY / "graphs.json").read_text())
GRAPHS = list(read_graphs(TINY / "graphs.json"))
ONE = json.dumps(RECORDS[0])

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "graphs.json"

    def write_and_read(content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return list(read_graphs(path))

    return write_and_read


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_padded_batches_match_the_reference(depth):
    expected = load_file(TINY / "expected.safetensors")
    batch = make_batch(GRAPHS, depth, Vocabulary(GRAPHS))
    assert len(batch) == 4
    for name, tensor in batch.items():
        assert torch.equal(tensor, expected[f"d{depth}.{name}"]), name


def test_a_row_token_by_token():
    graphs = [Graph([(0, 1), (1, 2), (3, 4)], root=0, target=2, neg_target=4, hops=[1, 2])]
    row = make_batch(graphs, 1, Vocabulary(graphs))["input_ids"][0]
    assert row.tolist() == [38, 0, 1, 34, 1, 2, 34, 3, 4, 35, 2, 4, 36, 0, 33, 2]


def test_a_star_is_two_arms_whose_nodes_are_never_read_as_latents():
    graph = star(20, random.Random(0))
    arm = set(pairwise([graph.root, *graph.hops]))
    assert len(arm) == 20 and arm < set(graph.edges) and graph.hops[-1] == graph.target
    other, node = dict(set(graph.edges) - arm), graph.root
    for _ in range(20):
        node = other.pop(node)
    assert node == graph.neg_target and not other
    tokens = Vocabulary([graph])
    row = make_batch([graph], 3, tokens)["input_ids"][0]
    assert (tokens.size, len(row)) == (50, 125 + 3 + 1)
    assert (row == tokens.latent).nonzero().flatten().tolist() == [125, 126, 127]


def test_hops_are_ordered_as_numbers(read):
    hops = {str(hop): [hop + 10] for hop in sorted(range(13), key=str)}
    assert read([RECORDS[0] | {"neighbor_k": hops}])[0].hops == list(range(11, 23))


def test_absent_hops_are_derived(read):
    bare = [{k: v for k, v in record.items() if k != "neighbor_k"} for record in RECORDS]
    assert read(bare) == [replace(graph, derived=True) for graph in GRAPHS]
    # 1 is a dead end and 2 a detour, so 3 is the lowest node on a shortest path.
    edges = [[0, 1], [0, 2], [2, 3], [0, 4], [0, 3], [3, 5], [4, 5], [5, 0]]
    assert read([{"edges": edges, "root": 0, "target": 5, "neg_target": 9}])[0].hops == [3, 5]


@pytest.mark.skipif(not PROSQA.exists(), reason="the public ProsQA sample is not here")
def test_derived_hops_agree_with_prosqa(read):
    records = json.loads(PROSQA.read_text())
    listed = [record.pop("neighbor_k") for record in records]
    assert len(list(read_graphs(PROSQA))) == 200
    for graph, hops in zip(read(records), listed, strict=True):
        assert graph.hops == [min(hops[str(hop)]) for hop in range(1, len(hops))]


@quick
@given(
    indent=st.sampled_from([None, 0, 2, "\t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    question=st.text(st.sampled_from('a é漢,"[]{}\\\n'), max_size=20),
    copies=st.integers(0, 6),
    margin=st.integers(0, 200),
)
def test_any_layout_gives_the_same_graphs(
    read, indent, newline, encoding, question, copies, margin
):
    records = [record | {"question": question} for record in RECORDS] * copies
    text = json.dumps(records, indent=indent, ensure_ascii=False)
    gap = " " * margin
    text = f"{gap}[{gap}{text[1:-1]}{gap}]{gap}\n".replace("\n", newline)
    assert read(text.encode(encoding)) == GRAPHS * copies


@quick
@given(at=st.integers(0, 2 * len(ONE) + 2), new=st.sampled_from([None, "", *'[]{},:"-0e. ']))
def test_a_damaged_file_is_refused_or_read_as_json_reads_it(read, at, new):
    text = f"[{ONE},{ONE}]"
    text = text[:at] if new is None else text[:at] + new + text[at + 1 :]
    try:
        graphs = read(text)
    except UserError as error:
        assert "graphs.json" in str(error)
    else:
        edges = [list(map(list, graph.edges)) for graph in graphs]
        assert edges == [record["edges"] for record in json.loads(text)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "truncated.*one JSON array"),
        (f"{ONE}\n{ONE}", "got `object`.*one JSON array"),
        (f"[{ONE},\n{ONE}", "truncated"),
        (f"[{ONE},\n\n]", r"trailing comma.*byte \d+"),
        (f"[{ONE}][{ONE}]", "trailing characters"),
        ("[" * 100_000, "recursion"),
        (f"[{ONE}]".encode("utf-16"), "in UTF-8"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ([RECORDS[0], 7], "graph 2: Expected `object`, got `int`"),
        ([{"edges": [[0, 1]], "root": 0}], "missing required field `target`"),
        ([RECORDS[0] | {"edges": []}], r"length >= 1 - at `\$.edges`"),
        ([RECORDS[0] | {"edges": [[1, 2, 3]]}], r"length 2.*edges\[0\].*pairs"),
        ([RECORDS[0] | {"edges": [["a", 2]]}], r"got `str`.*edges\[0\]\[0\]"),
        ([RECORDS[0] | {"root": -1}], r">= 0 - at `\$.root`"),
        ([RECORDS[0] | {"target": 10**9}], r"\$.target.*from 0 to 65535"),
        ([RECORDS[0] | {"neighbor_k": {"1": [2], "3": [4]}}], "for hop 2"),
        ([RECORDS[0] | {"neighbor_k": None, "target": 30}], "no path leads from root 4"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_limits(read, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="does not exist"):
        next(read_graphs(tmp_path / "absent.json"))
    with pytest.raises(UserError, match="is not a file"):
        next(read_graphs(tmp_path))
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100)
    with pytest.raises(UserError, match="has 101 bytes, over the limit"):
        read("?" * 101)


def test_a_batch_is_read_without_building_the_other_graphs(tmp_path):
    (path := tmp_path / "graphs.json").write_text(f'[{ONE}, "no graph"]')
    assert next(read_graphs(path)) == GRAPHS[0]
