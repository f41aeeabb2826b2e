"""What a sweep pins, refuses and says about the revisions that it compares."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlbench.core.config import select
from mlbench.core.errors import UserError
from mlbench.core.point import Code, Point
from mlbench.core.protocol import Side, SourceFile
from mlbench.engine.measurement import Measurement
from mlbench.launch import git
from mlbench.launch.revisions import WORKTREE
from mlbench.results.schema import ANSWERS, Advice, Record

_OF_A_COMMIT = re.compile(r"[0-9a-f]{40,64}:")


def side_notes(side: Side, code: Code, target: str) -> list[str]:
    """For the heading. It refuses a class that would bring the checkout's code to a commit."""
    if side.commit is None:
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


def refuse_moved_revisions(saved: Mapping[str, Record], points: Sequence[Point]) -> None:
    now = {select(p.config, "env.revision"): select(p.config, "env.commit") for p in points}
    for record in saved.values():
        sides = [(select(record.config, "env.revision"), select(record.config, "env.commit"))]
        if record.baseline:
            sides.append((record.baseline.labels.get("env.revision"), record.baseline.commit))
        for revision, commit in sides:
            if record.status in ANSWERS and commit and now.get(revision, commit) != commit:
                raise UserError(
                    f"{revision} was commit {commit[:12]} when this folder's points were measured "
                    f"and is now {now[revision][:12]}, so old and new rows would not be "
                    "comparable. Use a new folder."
                )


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
    if baseline and select(point.config, "env.revision") is None:
        theirs = baseline.point.code.imports | baseline.imports
        if shared := shared_modules(point.target, imports, baseline.point.target, theirs):
            yield Advice(
                "shared_module",
                f"{point.target} and {baseline.point.target} are in different folders, but both "
                f"imported {', '.join(shared[:3])}, so a difference there is not measured. To "
                f"compare two versions of a repository, use env.revision=main,{WORKTREE}.",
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
