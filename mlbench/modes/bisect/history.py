"""The range of commits that is searched, and what the search keeps in `sweep.json`."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct

from mlbench.core.errors import UserError
from mlbench.launch import git
from mlbench.modes.bisect.search import Level, Rules, Search
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.plan.validate import Allowed
from mlbench.results.reading import state_in
from mlbench.results.schema import Manifest

EXAMPLE = "python -m mlbench bisect v1.2..HEAD -- train.py"
_MOST_COMMITS = 100_000
_KEYS = {"metric": Allowed(Literal["time", "memory"], "time or memory")}
_LEAST_RISE = {"time": 0.05, "memory": 0.02}
_FIRST_SHARE, _MOST_SHARE = 0.3, 2.4  # of measure.seconds, for one comparison


class Commit(Struct, array_like=True):
    hash: str
    subject: str

    @property
    def short(self) -> str:
        return self.hash[:8]

    @property
    def title(self) -> str:
        return f'{self.short} "{self.subject}"'


class Bisection(Struct, kw_only=True):
    """Its dicts are by the commit's hash."""

    metric: str
    seconds: float  # measure.seconds
    commits: list[Commit]  # the oldest first
    first_point: str  # the id of the first commit's, which stands for all the other keys
    has_telling_ends: bool = True  # whether the end of an epoch matters at either end of the range
    levels: dict[str, Level] = {}
    pairs: dict[str, Level] = {}
    broken: dict[str, str] = {}  # why it does not run

    def search(self) -> Search:
        places = {commit.hash: at for at, commit in enumerate(self.commits)}
        levels, pairs = (
            {places[key]: level for key, level in known.items() if key in places}
            for known in (self.levels, self.pairs)
        )
        broken = {places[key] for key in self.broken if key in places}
        seconds = self.seconds
        rules = Rules(
            _LEAST_RISE[self.metric], _FIRST_SHARE * seconds, seconds, _MOST_SHARE * seconds
        )
        return Search(len(self.commits), levels, pairs, broken, rules)


def bisection_in(manifest: Manifest | None) -> Bisection | None:
    return state_in(manifest, "bisect", Bisection)


class History(Grid):
    """A grid of one point, which is the first commit."""

    def __init__(self, request: Request) -> None:
        ranges = [word for word in request.overrides if "=" not in word and word[:1] != "~"]
        keys = [word for word in request.overrides if word not in ranges]
        if len(ranges) != 1 or ranges[0].count("..") != 1 or "..." in ranges[0]:
            raise UserError(f"bisect needs one range of commits, GOOD..BAD, as in: {EXAMPLE}")
        if any(word.lstrip("+").startswith("env.revision=") for word in keys):
            raise UserError(f"{ranges[0]} names the revisions. Remove env.revision.")
        self.commits = _commits_in(ranges[0])
        keys.append(f"env.revision='{self.commits[0].hash}'")
        super().__init__(replace(request, overrides=keys), own_section="bisect")
        self.request = request
        if several := [axis[0].key for axis in self.axes if len(axis) > 1]:
            raise UserError(
                f"{several[0]} has several values, but only the commit may vary. Give one."
            )
        if self.baseline or self.launcher != "basic":
            raise UserError(
                "bisect chooses each comparison from the last, so it takes no baseline and no "
                "hydra/launcher. Remove that."
            )
        self.metric: str = self.section("bisect", _KEYS, "bisect.metric=memory")["metric"]


def _commits_in(text: str) -> list[Commit]:
    """The good end, and what leads from it to the bad one. A merged branch is one commit."""
    root, ends = git.repository_root(), []
    for name in text.split(".."):
        if (commit := git.find_commit(root, name or "HEAD")) is None:
            raise UserError(
                f"{name}, in {text}, names no commit in {root}. Give a tag, a branch or a hash. "
                "A shallow clone needs git fetch --unshallow."
            )
        ends.append(commit)
    good, bad = ends
    if good == bad or git.git(root, "rev-list", "--max-count=1", f"{bad}..{good}"):
        raise UserError(f"In {text}, the first commit must be an ancestor of the second.")
    asked = ["log", "--no-show-signature", "--encoding=UTF-8", "--format=%H %s"]
    most = f"--max-count={_MOST_COMMITS}"
    lines = git.listed(root, *asked, "--max-count=1", good, "--")
    lines += reversed(git.listed(root, *asked, most, "--first-parent", f"{good}..{bad}", "--"))
    if len(lines) > _MOST_COMMITS:
        raise UserError(f"{text} has over {_MOST_COMMITS:,} commits. Give a later start.")
    return [Commit(*line.partition(" ")[::2]) for line in lines]
