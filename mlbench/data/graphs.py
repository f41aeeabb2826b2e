"""Graph reachability questions: read from a file or generated, then laid out as Coconut's rows."""

import codecs
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from mlbench.core.errors import UserError
from mlbench.data.files import json_bytes

MAX_NODE = 2**16 - 1  # every number up to the largest costs a row of the embedding

_SHAPE = (
    "A graph file is one JSON array, in UTF-8, of objects with edges, root, target and neg_target. "
    f"Edges are [source, destination] pairs, and nodes are integers from 0 to {MAX_NODE}."
)

_Node = Annotated[int, msgspec.Meta(ge=0, le=MAX_NODE)]


class _StoredGraph(msgspec.Struct):
    edges: Annotated[list[tuple[_Node, _Node]], msgspec.Meta(min_length=1)]
    root: _Node
    target: _Node
    neg_target: _Node
    neighbor_k: dict[str, list[_Node]] | None = None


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
    """The file's graphs in order. Only those that the caller takes are built and checked."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. Give the path of a graph file, or none for star graphs."
        )
    content = json_bytes(path).removeprefix(codecs.BOM_UTF8)
    try:
        items = msgspec.json.decode(content, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON, or no array ({error}). {_SHAPE}") from None
    for number, item in enumerate(items, start=1):
        try:
            yield _graph(item)
        except UserError as error:
            raise UserError(f"{path} has a fault in graph {number}: {error}") from None


def _graph(item: msgspec.Raw) -> Graph:
    try:
        stored = msgspec.json.decode(item, type=_StoredGraph)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{error}. {_SHAPE}") from None
    edges, root, target = stored.edges, stored.root, stored.target
    if stored.neighbor_k:
        return Graph(edges, root, target, stored.neg_target, _listed_hops(stored.neighbor_k))
    return Graph(edges, root, target, stored.neg_target, _derive_hops(edges, root, target), True)


def _listed_hops(neighbor_k: dict[str, list[int]]) -> list[int]:
    """The first node of each hop from 1."""
    hops = []
    for hop in range(1, max(1, len(neighbor_k.keys() - {"0"})) + 1):
        if not (nodes := neighbor_k.get(str(hop))):
            raise UserError(
                f"neighbor_k has no list of nodes for hop {hop}. "
                'Map "1", "2", ... to lists of nodes, or leave neighbor_k out.'
            )
        hops.append(nodes[0])
    return hops


def _derive_hops(edges: list[tuple[int, int]], root: int, target: int) -> list[int]:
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
