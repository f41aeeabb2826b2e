"""Asking git about the user's repository, without writing to it or running its hooks."""

import os
import subprocess
from pathlib import Path

from mlbench.core.errors import UserError

_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.splitIndex=false",  # its shared half is written into .git
    "core.sparseCheckout=false",
    "index.sparse=false",
    "submodule.recurse=false",
    "filter.lfs.smudge=",  # it downloads into .git
    "filter.lfs.process=",
    "filter.lfs.required=false",
)
# Set inside a hook, where they would send a submodule's commands to the outer repository.
_LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(UserError):
    pass


def git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    """What the command prints. `index` stands in for the repository's own."""
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    variables = {k: v for k, v in os.environ.items() if k not in _LOCATING_VARIABLES}
    if index:
        variables["GIT_INDEX_FILE"] = str(index)
    command = ["git", "--no-optional-locks", *settings, *arguments]
    try:
        run = subprocess.run(
            command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError:
        raise UserError("env.revision needs git. Install it, or remove env.revision.") from None
    if run.returncode:
        said = " ".join(run.stderr.decode(errors="replace").split())
        raise GitError(f"env.revision: git {arguments[0]} failed in {folder}: {said}")
    return os.fsdecode(run.stdout).removesuffix("\n")


def listed(folder: Path, command: str, *arguments: str) -> list[str]:
    return git(folder, command, "-z", *arguments).split("\0")[:-1]


def repository_root() -> Path:
    try:
        return Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise UserError(f"{error}. Run mlbench inside a git repository.") from None


def find_commit(root: Path, revision: str) -> str | None:
    try:
        named = git(root, "rev-parse", "--verify", "--end-of-options", revision)
        if named.startswith("^"):  # it excludes a commit
            return None
        return git(root, "rev-parse", "--verify", f"{named}^{{commit}}")
    except GitError:
        return None


def common_folder(root: Path) -> Path:
    """The .git folder that all of a repository's checkouts share."""
    return (root / git(root, "rev-parse", "--git-common-dir")).resolve()


def checkouts(root: Path) -> list[Path]:
    """This one, the main one and the linked ones. An editable install may point to any."""
    common = common_folder(root)
    found = [root, *([common.parent] if common.name == ".git" else [])]
    for file in common.glob("worktrees/*/gitdir"):
        found.append((file.parent / os.fsdecode(file.read_bytes()).strip()).resolve().parent)
    return list(dict.fromkeys(found))
