"""What a sweep pins, refuses and says about the revisions that it compares."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlbench.core.config import Config, select
from mlbench.core.errors import UserError
from mlbench.core.point import Code, Point
from mlbench.core.protocol import Side, SourceFile
from mlbench.engine.measurement import Measurement
from mlbench.launch import git, worktree
from mlbench.launch.revisions import WORKTREE
from mlbench.results.schema import Advice, Record

_OF_A_COMMIT = re.compile(r"[0-9a-f]{40,64}:")


def side_notes(side: Side, code: Code, target: str) -> list[str]:
    """For the heading. It refuses a class that would bring the checkout's code to a commit."""
    if side.commit is None or side.commit != side.head:
        head = git.find_commit(Path(side.root), "HEAD")
        return [
            f"the files as they are, on commit {head[:12]}" if head else "the files as they are"
        ]
    notes = [f"commit {side.commit[:12]}", *side.notes]
    for file in map(Path, map(os.path.realpath, code.sent_files)):
        if file.is_relative_to(side.root) and file.is_file():
            twin = side.folder / file.relative_to(side.root)
            if twin.is_file() and twin.read_bytes() != file.read_bytes():
                raise UserError(
                    f"{target} is sent to the workers with code from {file}, which differs at "
                    f"commit {side.commit[:12]}, so both sides would run today's version. Define "
                    "the class at the top level of another module, and import it."
                )
    if code.sent_files:
        notes.append(f"{target} itself is as it is now, and only its imports are the commit's")
    return notes


def is_of_a_commit(file: SourceFile) -> bool:
    """Such a file cannot change, and is not on disk once its sweep has ended."""
    return bool(_OF_A_COMMIT.match(file.path))


def identity(config: Config) -> tuple[str | None, str | None]:
    """What its revision stood for: a commit, or the digest of the worktree's files."""
    return select(config, "env.commit"), select(config, "env.files")


def are_unchanged(record: Record, point: Point) -> bool:
    """Whether its revision and its baseline's still stand for what they did."""
    if record.baseline and point.baseline:
        before = record.baseline.commit, record.baseline.files
        if before != identity(point.baseline.config):
            return False
    return identity(record.config) == identity(point.config)


def warnings(measurement: Measurement) -> Iterator[Advice]:
    """Where a comparison may be of a thing with itself."""
    point, baseline = measurement.point, measurement.baseline
    imports = point.code.imports | measurement.imports
    commit = select(point.config, "env.commit")
    if commit and not any(map(is_of_a_commit, imports.values())):
        yield Advice(
            "revision_unused",
            f"It imported no file of commit {commit[:12]}, so it ran the same code as it would at "
            "any revision. Check that the code is committed, and imported from this repository.",
        )
    if baseline and (said := _shared_build(measurement, baseline)):
        yield Advice("shared_build", said)
    if baseline and select(point.config, "env.revision") is None:
        theirs = baseline.point.code.imports | baseline.imports
        if shared := shared_modules(point.target, imports, baseline.point.target, theirs):
            yield Advice(
                "shared_module",
                f"{point.target} and {baseline.point.target} are in different folders, but both "
                f"imported {', '.join(shared[:3])}, so a difference there is not measured. To "
                f"compare two versions of a repository, use env.revision=main,{WORKTREE}.",
            )


def _shared_build(own: Measurement, baseline: Measurement) -> str | None:
    """Says so if both sides ran one build product, whose sources may be what has changed."""
    loaded = own.loaded & baseline.loaded
    if not loaded or select(own.point.config, "env.build"):
        return None
    root = git.repository_root()
    if not (products := worktree.ignored(root, sorted(loaded))):
        return None
    commits = (select(one.point.config, "env.commit") for one in (baseline, own))
    read = own.loaded | own.opened | baseline.loaded | baseline.opened
    if not (unread := sorted(worktree.changed_files(root, *commits) - read)):
        return None
    return (
        f"Both sides loaded the same {products[0]}, which git ignores, and neither read "
        f"{', '.join(unread[:3])}, which changed. If one is built from the other, that change is "
        "not measured. Give the command that builds it, as in env.build=make."
    )


def shared_modules(
    target: str, imports: Mapping[str, SourceFile], other: str, others: Mapping[str, SourceFile]
) -> list[str]:
    """The user's modules that two classes from different folders took from the same file."""
    files = imports.get(target.rpartition(".")[0]), others.get(other.rpartition(".")[0])
    if len({os.path.dirname(file.path) for file in files if file}) < 2:
        return []
    return [
        f"{module} from {file.path}"
        for module, file in imports.items()
        if others.get(module) == file
        if not (target.startswith(f"{module}.") and other.startswith(f"{module}."))
    ]
