"""`env.revision`: a temporary copy of the user's repository for each commit that is measured."""

import contextlib
import copy
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlbench.core.config import Config, flatten, select
from mlbench.core.errors import UserError
from mlbench.core.protocol import Side
from mlbench.launch import worktree
from mlbench.launch.git import checkouts, common_folder, find_commit, git, listed, repository_root

WORKTREE = "worktree"
_SUBMODULE, _LINK = "160000", "120000"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")
_POINTER_BYTES = 1024
_NEVER_LINKED = (".git", "__pycache__")
_LARGEST_COPY = 64 * 2**20  # bytes, of a new file of the worktree's

Build = Callable[[Path, Path], None]  # takes the folder to run in, and the one that it may write to


class Tree:
    """The commit's copy of the checkout at `root`, somewhere below the empty folder `home`.

    Python files that git neither tracks nor ignores are new work, which the commit must not find.
    `is_named` picks those that it gets all the same, since they are what the user asked to run.
    With `is_worktree` the copy has the files as they are, on top of the commit.
    """

    def __init__(
        self,
        root: Path,
        commit: str,
        home: Path,
        is_named: Callable[[Path], bool],
        is_worktree: bool = False,
        build: Build | None = None,
    ) -> None:
        self._root, self._home, self._is_named = root, home, is_named
        self.folder = home / "files" / root.relative_to(root.anchor)
        self.borrowed: list[str] = []  # Python files from the checkout, relative to the root
        self.notes: list[str] = []
        self.built: list[str] = []
        self._repositories: list[Path] = []
        self._write(root, commit)
        if is_worktree:
            self._apply_edits(commit)
        self._twin(Path.cwd()).mkdir(parents=True, exist_ok=True)
        self._link_surroundings()
        if build:  # before the ignored files come, among which it would find its work done
            before = self._written_times()
            build(self._twin(Path.cwd()), home)
            after = self._written_times()
            self.built = [name for name, written in after.items() if before.get(name) != written]
        for repository in self._repositories:
            self._add_untracked(repository)

    def _apply_edits(self, commit: str) -> None:
        for name in worktree.changed_files(self._root, commit, None):
            path, twin = self._root / name, self.folder / name
            if twin.is_dir() and not twin.is_symlink():
                shutil.rmtree(twin)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                twin.unlink()
            if not os.path.lexists(path) or not self._has_room_for(twin):
                continue
            twin.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir() and not path.is_symlink():  # a submodule
                shutil.copytree(path, twin, symlinks=True, ignore=lambda *_: _NEVER_LINKED)
            elif not path.is_symlink() and path.stat().st_size > _LARGEST_COPY:
                twin.symlink_to(path)
            else:
                shutil.copy(path, twin, follow_symlinks=False)

    def _written_times(self) -> dict[str, int]:
        files = (Path(top, name) for top, _, names in os.walk(self.folder) for name in names)
        return {
            str(file.relative_to(self.folder)): file.lstat().st_mtime_ns
            for file in files
            if ".git" not in file.relative_to(self.folder).parts
        }

    def _twin(self, path: Path) -> Path:
        return self._home / "files" / path.relative_to(path.anchor)

    def _write(self, repository: Path, commit: str) -> None:
        # Not `git archive`, which obeys export-ignore and export-subst.
        folder, index = self._twin(repository), self._home / "index"
        folder.mkdir(parents=True, exist_ok=True)
        git(repository, "read-tree", commit, index=index)
        git(repository, "checkout-index", "--all", f"--prefix={folder}/", index=index)
        _give_history(folder, repository, commit, index)
        for line in listed(repository, "ls-tree", "-r", commit):
            details, _, name = line.partition("\t")
            mode, _, object_id = details.split()
            if mode == _SUBMODULE:
                self._write_submodule(repository / name, object_id)
            elif mode == _LINK:
                self._keep_link_inside(repository / name)
            else:
                self._replace_lfs_pointer(repository, repository / name)
        self._repositories.append(repository)

    def _write_submodule(self, path: Path, commit: str) -> None:
        name = path.relative_to(self._root)
        if not (path / ".git").exists():
            self.notes.append(f"its submodule {name} is empty, since it is not checked out")
        elif find_commit(path, commit):
            self._write(path, commit)
        else:
            raise UserError(
                f"env.revision needs commit {commit[:12]} of the submodule {name}, which lacks "
                f"it. Run git fetch in {path}."
            )

    def _keep_link_inside(self, path: Path) -> None:
        """An absolute link into the checkout would lead to the other side's file."""
        link = self._twin(path)
        if link.is_symlink() and link.readlink().is_relative_to(self._root):
            target = self._twin(link.readlink())
            link.unlink()
            link.symlink_to(target)

    def _replace_lfs_pointer(self, repository: Path, path: Path) -> None:
        file = self._twin(path)
        is_small = file.stat().st_size < _POINTER_BYTES
        if not (is_small and (pointer := _LFS_POINTER.match(file.read_bytes()))):
            return
        digest = pointer[1].decode()
        stored = common_folder(repository) / "lfs/objects" / digest[:2] / digest[2:4] / digest
        if stored.exists():
            shutil.copyfile(stored, file)  # a write through a link would damage the store
        else:
            file.unlink()
            name = path.relative_to(self._root)
            self.notes.append(f"it lacks {name}, which git lfs fetch has not downloaded")

    def _add_untracked(self, repository: Path) -> None:
        new_code = set(untracked_code(repository))
        # These are made and filled one by one, since a link would show all that they hold.
        opened = {folder for file in new_code for folder in file.parents}
        opened |= {Path.cwd(), *Path.cwd().parents}
        waiting = [
            repository / name for name in listed(repository, "ls-files", "--others", "--directory")
        ]
        while waiting:
            path = waiting.pop()
            twin = self._twin(path)
            if path.name in _NEVER_LINKED or not self._has_room_for(twin):
                continue
            if path.is_dir() and not path.is_symlink() and (twin.is_dir() or path in opened):
                waiting += path.iterdir()
            elif not twin.exists() and (path not in new_code or self._is_named(path)):
                twin.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix == ".py" and path.is_file():  # resolve() must not lead back
                    shutil.copyfile(path, twin)
                    self.borrowed.append(str(path.relative_to(self._root)))
                    if path in new_code:
                        self.notes.append(f"{self.borrowed[-1]} is untracked, so is as it is now")
                else:
                    twin.symlink_to(path)

    def _has_room_for(self, twin: Path) -> bool:
        """Not where the commit has a link, through which a write would leave the copy."""
        above = [folder for folder in twin.parents if folder.is_relative_to(self.folder)]
        return not twin.is_symlink() and not any(f.is_symlink() or f.is_file() for f in above)

    def _link_surroundings(self) -> None:
        """So that a path such as ../data leads where it does from the checkout."""
        for folder in self._root.parents:
            with contextlib.suppress(PermissionError):
                for path in folder.iterdir():
                    if path.name not in _NEVER_LINKED and not self._root.is_relative_to(path):
                        self._twin(path).symlink_to(path)


class Revisions:
    """Each revision's commit as it was first found, since a branch can move, and its copy."""

    def __init__(self, new_folder: Callable[[], Path]) -> None:
        self._new_folder = new_folder
        self._commits: dict[str, str | None] = {WORKTREE: None}
        self._files: str | None = None
        self._trees: dict[tuple[object, ...], Tree] = {}
        self._sides: dict[tuple[object, ...], Side] = {}

    def forget(self) -> None:
        """For a new sweep, since branches and the checkout's untracked files may have changed."""
        self._commits, self._files = {WORKTREE: None}, None
        self._trees.clear()
        self._sides.clear()

    def commit_of(self, config: Config) -> str | None:
        """Of a config with a revision. None for the worktree."""
        revision = select(config, "env.revision")
        if revision not in self._commits:
            self._commits[revision] = _commit_of(revision)
        return self._commits[revision]

    def pinned(self, config: Config) -> Config:
        """The config with `env.commit`, if it has a revision, and for the worktree `env.files`."""
        if select(config, "env.revision") is None:
            return config
        config = copy.deepcopy(config)
        config["env"]["commit"] = self.commit_of(config)
        if config["env"]["commit"] is None:
            config["env"]["files"] = self._worktree_digest()
        return config

    def _worktree_digest(self) -> str:
        self._files = self._files or worktree.digest(repository_root())
        return self._files

    def side(self, commit: str | None, words: Sequence[str], build: Build | None = None) -> Side:
        """Where workers run at that commit, or for None at the files as they are."""
        key = (commit, build, *words)
        if key not in self._sides:
            self._sides[key] = self._new_side(commit, words, build)
        return self._sides[key]

    def _new_side(self, commit: str | None, words: Sequence[str], build: Build | None) -> Side:
        root = repository_root()
        folders = list(map(str, checkouts(root)))
        if commit is None and build is None:
            return Side(str(root), str(root), folders)
        head, name = commit or _commit_of("HEAD"), commit or self._worktree_digest()
        named = [file for file in untracked_code(root) if is_named(file, words)]
        key = (commit, build, *named)
        if key not in self._trees:
            try:
                self._trees[key] = Tree(
                    root, head, self._new_folder(), lambda f: is_named(f, words), not commit, build
                )
            except OSError as error:
                raise UserError(
                    f"Commit {head[:12]} cannot be copied: {error}. If the disk is full, set "
                    "TMPDIR to a folder with more room."
                ) from None
        tree = self._trees[key]
        return Side(
            str(root), str(tree.folder), folders, name, tree.borrowed, tree.notes, head, tree.built
        )


def _give_history(folder: Path, repository: Path, commit: str, index: Path) -> None:
    """A .git of the copy's own, which reads the repository's objects and never writes to them."""
    own, common = folder / ".git", common_folder(repository)
    (own / "objects/info").mkdir(parents=True)
    (own / "refs").mkdir()
    (own / "objects/info/alternates").write_bytes(os.fsencode(common / "objects"))
    (own / "HEAD").write_text(f"{commit}\n")
    refs = git(repository, "for-each-ref", "--format=%(objectname) %(refname)")
    (own / "packed-refs").write_bytes(os.fsencode(f"{refs}\n" if refs else ""))
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", own)
    index.replace(own / "index")


def checkout_changes(side: Side) -> tuple[dict[str, str], dict[str, str]]:
    """What turns an overlay of the checkout into the commit: files to copy, and texts to write."""
    root, commit = Path(side.root), str(side.head)
    names = listed(root, "diff-index", "--name-only", "--no-renames", commit)
    names += [str(file.relative_to(root)) for file in untracked_code(root)] + side.built
    copied = {f"{root}/{name}": f"{side.folder}/{name}" for name in names}
    own = git(root, "rev-parse", "--absolute-git-dir")
    return copied | {f"{own}/index": f"{side.folder}/.git/index"}, {f"{own}/HEAD": f"{commit}\n"}


def _commit_of(revision: str) -> str:
    root = repository_root()
    if commit := find_commit(root, revision):
        return commit
    fix = "A remote's branch needs git fetch, and a name like origin/main."
    if (common_folder(root) / "shallow").exists():
        fix = (
            "This clone is shallow. For a branch, run git fetch --depth=1 origin main:main. For "
            "an earlier commit, run git fetch --unshallow."
        )
    raise UserError(
        f"env.revision={revision} names no single commit in {root}. Give a branch, a tag, a "
        f"commit or {WORKTREE}. {fix}"
    )


def is_named(file: Path, words: Sequence[str]) -> bool:
    """Whether one of the words names that Python file, by its path or as a module."""
    for word in words:
        if word.endswith(".py") and os.path.realpath(word) == str(file):
            return True
        parts = word.split(".")
        for module in (tuple(parts), tuple(parts[:-1])):
            if module and file.with_suffix("").parts[-len(module) :] == module:
                return True
    return False


def words_of(config: Config) -> Iterator[str]:
    """The texts that say what to run."""
    for _, value in flatten({"workload": config["workload"], "model": config["model"]}):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and "\0" not in item:
                yield item


def untracked_code(repository: Path) -> list[Path]:
    """The Python files that git neither tracks nor ignores, apart from an environment's."""
    names = listed(repository, "ls-files", "--others", "--exclude-standard", "--", "*.py")
    return [repository / name for name in names if "site-packages" not in Path(name).parts]
