"""What shows something and measures nothing: `--help`, `--cfg` and `--info`."""

import sys
import textwrap
from collections.abc import Sequence
from typing import Any
from unittest import mock

import hydra
from omegaconf import OmegaConf

from mlbench.core.config import PRECISION_ALIASES, select, show
from mlbench.core.device_kinds import kind_named
from mlbench.core.errors import UserError
from mlbench.plan.compose import Composer
from mlbench.plan.config_tree import VERSION_BASE, ConfigTree
from mlbench.plan.grammar import as_typed
from mlbench.plan.grid import Grid
from mlbench.plan.request import Override

OVERVIEW = """\
What does my step cost?      mlbench -- train.py
Is my change slower?         mlbench gate main -- train.py
Why?                         mlbench why env.revision=main,worktree -- train.py
What would make it faster?   mlbench tune -- train.py
Will it fit?                 mlbench estimate device.card=L4 -- train.py

usage: mlbench [COMMAND] [key=value ...] [-- your command, as you would type it]
A list of values compares them: mlbench batch=16,64 -- train.py --batch-size {batch}

  precision=fp32,bf16  compile=false,true  apply.num_workers=0,4   change a script with no edits
  env.revision=main,worktree  env.python=old,new                   compare code or environments
  device=cuda  measure.seconds=20  hydra.sweep.dir=DIR             where, and for how long
  workload=lm_train  workload._target_=my_module.Train             a built-in step, or your class

Further commands, each with a --help of its own:
  bisect GOOD..BAD   find the commit that made it slower
  report [DIR]       print a saved table, rebuild its page, or judge it
  resume DIR         finish a sweep, or give it more time
  check              see what this machine can resolve
  cast SRC DST       save a 16-bit copy of a SmolVLA checkpoint

mlbench --help all lists the workloads, groups and flags."""
_FLAGS = """
Flags:
  --format md       print the table as Markdown
  --config-dir DIR  add your own workloads, models and experiments
  --cfg job         print the first point's config, which has every key
  --version
  Hydra's --config-path, --config-name, --info and --shell-completion work too: see --hydra-help."""


def choices_text(tree: ConfigTree) -> str:
    composer, lines = Composer(tree), ["Workloads (workload=NAME) and their sweep keys:"]
    for name in tree.options("workload"):
        try:
            config = composer.groups_only([Override("workload", name)])
        except UserError as error:
            lines.append(_entry(name, str(error)))
            continue
        sweep = config.get("sweep") or {}
        keys = " ".join(f"sweep.{key}={show(sweep[key])}" for key in sweep if _is_plain(sweep[key]))
        lines.append(_entry(name, config.rules.question or ""))
        lines.append(_entry("", keys or "+sweep.<argument>=… for each argument that you vary"))
    lines.append("\nStored grids (sweep=NAME):")
    lines += [_stored_sweep(tree, name) for name in tree.stored_sweeps()]
    lines.append("\nGroups:")
    for group in ("model", "device", "precision", "optimizer", "experiment"):
        options = [name for name in tree.options(group) if name not in PRECISION_ALIASES]
        lines.append(_entry(group, ", ".join(options)))
    return "\n".join([*lines, _FLAGS])


def _stored_sweep(tree: ConfigTree, name: str) -> str:
    params = select(tree.content(f"sweep/{name}"), "hydra.sweeper.params") or {}
    return _entry(name, " ".join(f"{key}={show(value)}" for key, value in params.items()), 17)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _entry(name: str, text: str, width: int = 11) -> str:
    first, rest = f"  {name:<{width}} ", " " * (width + 3)
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest) or f"  {name}"


def config_text(grid: Grid, part: str, package: str | None, resolve: bool) -> str:
    """The first point's config. `part` is job, hydra or all."""
    sizes, comments = _default_sizes(grid)
    if len(grid.cells) > 1:
        comments.insert(0, f"The first of {len(grid.cells)} points.")
    values = [*sizes, *grid.cells[0]]
    whole = grid.composer.whole(values)
    config: Any = OmegaConf.to_container(whole)
    if resolve:
        config = {"hydra": config["hydra"], **grid.compose(values)[0]}
        if part != "job":
            config["hydra"] = grid.composer.resolve_hydra_node(whole, values)
    if part == "hydra":
        config, comments = {"hydra": config["hydra"]}, []
    elif part == "job":
        del config["hydra"]
    if package not in (None, "_global_"):
        absent = object()
        config = select(config, str(package), absent)
        if config is absent:
            raise UserError(f"--package {package} is not in the config. See --cfg {part} for it.")
        comments.insert(0, f"@package {package}")
    elif part == "job":
        config.pop("rules", None)  # internal
    text = OmegaConf.to_yaml(config) if isinstance(config, dict | list) else f"{config}\n"
    return "".join(f"# {comment}\n" for comment in comments if text.count("\n") > 1) + text


def _default_sizes(grid: Grid) -> tuple[list[Override], list[str]]:
    """The workload's defaults for the device. If that is not known yet, comments on them."""
    devices = {config["device"]["type"] for config in grid.configs}
    on_cpu = any(kind_named(device).is_host for device in devices - {"auto"})
    if on_cpu or "auto" not in devices:
        return grid.default_sizes(grid.configs[0], on_cpu), []
    comments = [
        f"On a {name}, these defaults apply too: {' '.join(map(as_typed, sizes))}"
        for name in ("CPU", "GPU")
        if (sizes := grid.default_sizes(grid.configs[0], on_cpu=name == "CPU"))
    ]
    advice = "Name the device, as in device=cpu, to see just what will run."
    return [], [*comments, advice] if comments else []


def ask_hydra(tree: ConfigTree, words: Sequence[str]) -> None:
    """Have Hydra answer a command line itself. It must be one that runs no job."""

    @hydra.main(config_path=str(tree.folder), config_name=tree.name, version_base=VERSION_BASE)
    def mlbench(config: object) -> None:
        raise AssertionError(f"{words} ran a job")

    # Hydra reads only sys.argv, and names the command to complete after its first word.
    with tree.in_use(), mock.patch.object(sys, "argv", ["mlbench", *words]):
        mlbench()
