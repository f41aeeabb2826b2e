"""The text of a script's own YAML or JSON file, with some of its values replaced."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mlbench.core.config import flatten, select
from mlbench.core.errors import UserError
from mlbench.plan.mistakes import did_you_mean

_ANCHOR = re.compile(r"&\S+")
_ABSENT = object()


def edited_text(path: Path, name: str, values: Mapping[str, Any]) -> str:
    """`name` is the path as it was typed. A key that the file lacks is refused."""
    replace = _in_json if path.suffix.lower() == ".json" else _in_yaml
    try:
        text = path.read_bytes().decode("utf-8-sig")
        for key, value in flatten(values):
            text = replace(text, name, key, value)
    except OSError as error:
        raise UserError(f"workload.config={name}: {error.strerror}. Correct the path.") from None
    except (UnicodeError, json.JSONDecodeError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name} is not one YAML or JSON document in UTF-8: {cause}") from None
    return text


def _in_json(text: str, name: str, key: str, value: Any) -> str:
    document, (parent, _, last) = json.loads(text), key.rpartition(".")
    holder = select(document, parent) if parent else document
    if select(document, key, _ABSENT) is _ABSENT:
        raise _lacks(name, key, list(holder) if isinstance(holder, dict) else [])
    holder[int(last) if isinstance(holder, list) else last] = value
    return json.dumps(document, indent=2)


def _in_yaml(text: str, name: str, key: str, value: Any) -> str:
    """Only the value's own characters change, since a comment or a tag may mean something."""
    node, after_key = yaml.compose(text, yaml.SafeLoader), None
    for part in key.split("."):
        children = _children(node)
        if part not in children:
            raise _lacks(name, key, list(children))
        outer, (after_key, node) = node, children[part]
        if node.start_mark.index < (after_key or outer.start_mark.index):
            raise UserError(
                f"In {name}, {key} is an alias of a value on line {node.start_mark.line + 1}. "
                "Name that value's key, or write this one out."
            )
    start, end = node.start_mark.index, _end(node, text)
    anchor = _ANCHOR.match(text, start, end)
    new = f"{anchor[0]} {_as_yaml(value)}" if anchor else _as_yaml(value)
    if after_key is None:
        return text[:start] + new + text[end:]
    return f"{text[:after_key]}: {new}{text[end:]}"


def _children(node: Any) -> dict[str, tuple[int | None, Any]]:
    """Each with the place where its key ends."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): (key.end_mark.index, value) for key, value in node.value}
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    return {str(index): (None, item) for index, item in enumerate(items)}


def _end(node: Any, text: str) -> int:
    """A block's own mark lies at the next key, after the comments between them."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end(list(_children(node).values())[-1][1], text)
    return len(text[: node.end_mark.index].rstrip())


def _as_yaml(value: Any) -> str:
    """Within a list, so that it has the quotes that it needs anywhere."""
    return yaml.safe_dump([value], default_flow_style=True, width=float("inf")).strip()[1:-1]


def _lacks(name: str, key: str, siblings: list[str]) -> UserError:
    parent = key.rpartition(".")[0]
    known = [f"config.{parent}.{one}" if parent else f"config.{one}" for one in siblings]
    there = f" Its keys there are: {', '.join(siblings[:20])}." if siblings else ""
    return UserError(
        f"{name} has no key {key}, so config.{key} would have no effect."
        f"{did_you_mean(f'config.{key}', known)}{there}"
    )
