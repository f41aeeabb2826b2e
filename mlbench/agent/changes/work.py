"""What the parts that change a script share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from mlbench.agent.changes import sites
from mlbench.agent.changes.editor import Editor


@dataclass
class Work:
    device: str  # its kind
    left: dict[str, Any]  # the changes that were asked for, but for those that a framework took
    editor: Editor = field(default_factory=Editor)
    obstacles: dict[str, str] = field(default_factory=dict)  # why a key cannot take effect
    scopes: list[sites.Scope] = field(default_factory=list)  # where each optimizer was made
    optimizers: WeakSet[Optimizer] = field(default_factory=WeakSet)

    def add_lines(self, key: str, lines: Sequence[str], module: nn.Module | None = None) -> None:
        """They go before the training starts. In them, {} stands for the module's name."""
        in_loop = reversed(sites.scopes(leaves_loops=True))
        for site, names, leaves_loops in (*self.scopes, *in_loop):
            if module is None or id(module) in names:
                named = [line.format(names.get(id(module))) for line in lines]
                self.editor.before(key, site, named, leaves_loops)
                return
        remarks = [f"# {line.format('model')}" for line in lines]
        opening = f"# Once, with model as the {type(module).__name__} that this runs:"
        self.editor.before(key, sites.innermost_site(), [opening, *remarks])
