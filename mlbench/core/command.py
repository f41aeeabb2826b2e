"""The command of `workload=script`: words in which a sweep key in braces stands for its value."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlbench.core.config import show

_NAME_IN_BRACES = re.compile(r"(?<!\$)\{([\w-]+)\}")


def names_in(command: Sequence[str]) -> list[str]:
    """The names in braces, whether or not they are sweep keys."""
    return [name for word in command for name in _NAME_IN_BRACES.findall(str(word))]


def fill(command: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Each word stays one word, whatever a value holds. Other braces pass through."""

    def value(match: re.Match[str]) -> str:
        return show(values[match[1]]) if match[1] in values else match[0]

    return [_NAME_IN_BRACES.sub(value, show(word)) for word in command]
