"""Graph reachability questions: read from a file or generated, then laid out as Coconut's rows."""

import json
import random
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from mlbench.core.errors import UserError

MAX_FILE_BYTES = 2**30  # 100,000 ProsQA graphs take 180 MB
MAX_GRAPH_CHARS = 2**20
MAX_NODE = 2**16 - 1  # every number up to the largest costs a row of the embedding

_FIELDS = ("edges", "root", "target", "neg_target")
_SHAPE = "A graph file is one JSON array of objects with edges, root, target and neg_target."
_PUNCTUATION = re.compile(r"\s*(\S?)\s*")


@dataclass(frozen=True)
class Graph:
    edges: Sequence[Sequence[int]]
    root: int
    target: int
    neg_target: int
    hops: Sequence[int]  # the answer at 1, 2, ... hops from the root
    derived: bool = False  # the file had no neighbor_k, so the hops come from the edges

    @property
    def prompt_length(self) -> int:
        return 3 * len(self.edges) + 5


class Vocabulary:
    """Node n is token n. Nine other tokens follow the nodes, of which rows use five."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        largest = max(
            max(g.root, g.target, g.neg_target, *g.hops, *chain(*g.edges)) for g in graphs
        )
        nodes = max(31, largest + 1)  # 31 gives the ids of the published models
        self.latent, self.separator, self.question, self.root = range(nodes + 2, nodes + 6)
        self.eos = nodes + 7
        self.size = nodes + 9


def make_batch(graphs: Sequence[Graph], n_latent: int, tokens: Vocabulary) -> dict[str, Tensor]:
    """Coconut's four inputs. Rows are padded on the left, so that their latents line up."""
    width = max(graph.prompt_length for graph in graphs)
    rows = []
    for graph in graphs:
        row = [tokens.eos] * (width - graph.prompt_length + 1)
        for source, destination in graph.edges:
            row += [source, destination, tokens.separator]
        row[-1] = tokens.question
        row += [graph.target, graph.neg_target, tokens.root, graph.root]
        row += [tokens.latent] * n_latent
        rows.append([*row, graph.hops[min(n_latent, len(graph.hops) - 1)]])
    input_ids = torch.tensor(rows)
    padding = torch.tensor([[width - graph.prompt_length] for graph in graphs])
    positions = torch.arange(input_ids.shape[1]) - padding
    labels = torch.full_like(input_ids, -100)
    labels[:, -1] = input_ids[:, -1]
    return {
        "input_ids": input_ids,
        "attention_mask": (positions >= 0).long(),
        "labels": labels,
        "position_ids": positions.clamp(min=0),
    }


def star(length: int, rng: random.Random) -> Graph:
    """A root with two arms of `length` edges, which end in the target and the other candidate."""
    root, *others = rng.sample(range(2 * length + 1), 2 * length + 1)
    arm, other_arm = others[:length], others[length:]
    edges = [*pairwise([root, *arm]), *pairwise([root, *other_arm])]
    rng.shuffle(edges)
    return Graph(edges, root, arm[-1], other_arm[-1], arm)


def read_graphs(path: Path) -> Iterator[Graph]:
    """The file's graphs in order. Only as much is read as the caller takes."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise UserError(f"{problem}. Give the path of a graph file, or none for star graphs.")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(
                f"has {size:,} bytes, over the limit of {MAX_FILE_BYTES / 2**30:g} GiB. "
                "Only the first batch is used, so save fewer graphs."
            )
        with path.open(encoding="utf-8-sig") as file:
            for number, record in enumerate(_array_items(file), start=1):
                try:
                    yield _graph(record)
                except UserError as error:
                    raise UserError(f"has a fault in graph {number}: {error}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as plain JSON in UTF-8.") from None
    except UserError as error:
        raise UserError(f"{path} {error}") from None


def _array_items(file: TextIO) -> Iterator[Any]:
    """The items of a JSON array, holding only a few MiB of it at a time."""
    decoder = json.JSONDecoder()
    text, at, lines_dropped, expected = "", 0, 0, "["
    while True:
        if len(text) - at < MAX_GRAPH_CHARS and (more := file.read(2 * MAX_GRAPH_CHARS)):
            lines_dropped += text.count("\n", 0, at)
            text, at = text[at:] + more, 0
        match = _PUNCTUATION.match(text, at)
        assert match  # the pattern also matches nothing
        mark, at = match[1], match.end()
        try:
            if expected == "[" and mark != "[":
                if text.startswith("version https://git-lfs"):
                    raise UserError("is a Git LFS pointer, not the data. Run `git lfs pull` there.")
                found = f"starts with {mark!r}" if mark else "is empty"
                raise UserError(f"{found}. {_SHAPE}")
            if mark == "[" == expected and text.startswith("]", at):
                expected = ","
                continue
            if mark == "]":
                if at < len(text):
                    raise json.JSONDecodeError("Text after the array's end", text, at)
                return
            if mark != expected:
                problem = "Expecting ',' or ']'" if mark else "The array is cut short"
                raise json.JSONDecodeError(problem, text, match.start(1))
            item, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            line = lines_dropped + error.lineno
            ran_out = error.pos > len(text) - 8 or error.msg.startswith("Unterminated")
            if ran_out and file.read(1):
                raise UserError(
                    f"has a graph of over {MAX_GRAPH_CHARS:,} characters at line {line}. Remove it."
                ) from None
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UserError(f"is not valid JSON at line {line}: {problem}. {_SHAPE}") from None
        except UserError:
            raise
        except (RecursionError, ValueError):
            raise UserError(f"has nesting or a number too large to read. {_SHAPE}") from None
        expected = ","
        yield item


def _graph(record: Any) -> Graph:
    if not isinstance(record, dict):
        raise UserError(f"it is {reprlib.repr(record)}, not an object. {_SHAPE}")
    if missing := [field for field in _FIELDS if field not in record]:
        raise UserError(f"it has no {' and no '.join(missing)}. {_SHAPE}")
    edges, root, target, neg_target = (record[field] for field in _FIELDS)
    for edge in edges if isinstance(edges, list) and edges else [edges]:
        if not isinstance(edge, list) or len(edge) != 2:
            raise UserError(
                f"edges has {reprlib.repr(edge)}. Give a list of [source, destination] pairs."
            )
    _check_nodes("edges", chain.from_iterable(edges))
    for field in _FIELDS[1:]:
        _check_nodes(field, [record[field]])
    if record.get("neighbor_k") in (None, {}):
        return Graph(edges, root, target, neg_target, _derive_hops(edges, root, target), True)
    return Graph(edges, root, target, neg_target, _listed_hops(record["neighbor_k"]))


def _check_nodes(field: str, nodes: Iterable[Any]) -> None:
    for node in nodes:
        if type(node) is not int or not 0 <= node <= MAX_NODE:
            raise UserError(
                f"{field} has the node {reprlib.repr(node)}. "
                f"Number the nodes with integers from 0 to {MAX_NODE}."
            )


def _listed_hops(neighbor_k: Any) -> list[int]:
    """The first node of each hop from 1."""
    fix = 'Map "1", "2", ... to lists of nodes, or leave neighbor_k out.'
    if not isinstance(neighbor_k, dict):
        raise UserError(f"neighbor_k is {reprlib.repr(neighbor_k)}. {fix}")
    hops = []
    for hop in range(1, max(1, len(neighbor_k.keys() - {"0"})) + 1):
        nodes = neighbor_k.get(str(hop))
        if not isinstance(nodes, list) or not nodes:
            raise UserError(f"neighbor_k has no list of nodes for hop {hop}. {fix}")
        _check_nodes("neighbor_k", nodes)
        hops.append(nodes[0])
    return hops


def _derive_hops(edges: list[list[int]], root: int, target: int) -> list[int]:
    """For each hop, the lowest node at that distance on a shortest path to the target."""
    children = defaultdict(set)
    for source, destination in edges:
        children[source].add(destination)
    levels, seen = [{root}], {root}
    while levels[-1] and target not in seen:
        levels.append({child for node in levels[-1] for child in children[node]} - seen)
        seen |= levels[-1]
    if target not in seen or target == root:
        raise UserError(
            f"it has no neighbor_k, and no path leads from root {root} to target {target}. "
            "Edges are directed: [source, destination]."
        )
    hops, on_path = [target], {target}
    for level in reversed(levels[1:-1]):
        on_path = {node for node in level if children[node] & on_path}
        hops.append(min(on_path))
    return hops[::-1]
