"""The search on simulated histories, and the command on a real one with fake workers."""

import math
import random
import subprocess
from pathlib import Path

import pytest
from conftest import FAKE
from fake_workers import FakeWorker

import mlbench
from mlbench.core import protocol
from mlbench.core.errors import UserError
from mlbench.modes.bisect import Bisect
from mlbench.modes.bisect.search import Level, Rules, Search
from mlbench.plan.request import Request
from mlbench.run import session
from mlbench.run.progress import Progress

RULES = Rules(least=0.05, first_s=6, pair_s=20, most_s=48)


def search_through(times, seed=0, noise=0.015):
    """`times` has None for a commit that does not run. Returns the search and its comparisons."""
    rng, levels, pairs, broken, made = random.Random(seed), {}, {}, set(), []
    while wanted := (search := Search(len(times), levels, pairs, broken, RULES)).next():
        made.append(wanted)
        assert len(made) < 200
        failed = {at for at in wanted[:2] if times[at] is None}
        broken |= failed
        if not failed:
            scatter = noise * math.sqrt(6 / wanted.seconds)
            ratio = times[wanted.commit] / times[wanted.against] * rng.lognormvariate(0, scatter)
            known = pairs if wanted.is_pair else levels
            known[wanted.commit] = Level(ratio, 2.5 * scatter, wanted.seconds)
    return search, made


def blamed(search):
    return [(one.start, one.end) for one in search.culprits()]


def test_one_slowdown_is_found_wherever_it_is_in_few_comparisons():
    counts = []
    for at in range(1, 65):
        search, made = search_through([1] * at + [1.15] * (65 - at), seed=at)
        assert blamed(search) == [(at - 1, at)]
        counts.append(len(made))
    assert sorted(counts)[32] == 8  # the ends, six halvings and the pair


def test_two_slowdowns_are_two():
    for seed in range(20):
        search, _ = search_through([1] * 10 + [1.15] * 30 + [1.5] * 25, seed)
        assert blamed(search) == [(9, 10), (39, 40)]


@pytest.mark.parametrize(
    "times", [[1] * 65, [1.004**at for at in range(65)]], ids=["flat", "gradual"]
)
def test_no_commit_is_blamed_where_none_did_it(times):
    assert not any(blamed(search_through(times, seed)[0]) for seed in range(20))


def test_noise_buys_time_and_is_never_a_guess():
    for seed in range(30):
        search, made = search_through([1] * 20 + [1.15] * 45, seed, noise=0.06)
        assert blamed(search) in ([], [(19, 20)]) and max(one.seconds for one in made) > 6


def test_commits_that_do_not_run_are_skipped_at_the_ends_too():
    search, _ = search_through([None, 1, 1, 1, None, None, 1.3, 1.3, 1.3])
    assert blamed(search) == [(3, 6)]
    search, made = search_through([None] * 65)
    assert not search.has_ends and len(made) == 1


def git(*words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *who, *words], text=True).strip()


@pytest.fixture
def bisect(fake, tmp_path, monkeypatch):
    """Makes a commit for each step time, and searches them. A fake step's MiB are its ms."""
    monkeypatch.chdir(tmp_path)
    git("init", "-qb", "main")
    times, ask = {}, FakeWorker.ask

    def at_commit(worker, command, *rest, **options):
        reply = ask(worker, command, *rest, **options)
        if isinstance(command, protocol.Configure):
            if (ms := times[command.config["env"]["commit"]]) is None:
                raise protocol.Failure("error", "it is broken")
            worker.sweep = {"ms": ms, "mib": ms}
        if isinstance(command, protocol.TimeSlice):
            reply.lines = protocol.Lines(command.steps)
        return reply

    monkeypatch.setattr(FakeWorker, "ask", at_commit)

    def bisect(steps_ms, *keys):
        for ms in steps_ms:
            git("commit", "-qm", f"Change {len(times)}", "--allow-empty")
            times[git("rev-parse", "HEAD")] = ms
        words = [f"{next(iter(times))}..HEAD", *FAKE, "measure.seconds=2", *keys]
        outcome = session.run(Bisect(Request(words, output=Path("out"))), Progress(), fake)
        return outcome, " ".join(Bisect.table(outcome.results).answer)

    return bisect


@pytest.mark.parametrize("metric", ["time", "memory"])
def test_the_folder_has_the_culprit_and_a_second_run_measures_nothing(bisect, fake, metric):
    outcome, said = bisect([100, 100, None, 100, 130, 130], f"bisect.metric={metric}")
    assert outcome.answered and '"Change 4" made the step' in said and "1.3" in said
    rows = mlbench.load("out")
    assert list(rows[rows.culprit].revision) == [git("rev-parse", "HEAD~1")]
    assert rows.culprit.dtype == "boolean" and git("status", "--short", "-uno") == ""
    clock = fake.now
    assert bisect([], f"bisect.metric={metric}")[1] == said and fake.now == clock


def test_equal_ends_are_an_answer_and_broken_ones_are_not(bisect):
    outcome, said = bisect([None, 100, None])
    assert not outcome.answered and "it is broken" in said
    outcome, said = bisect([100])
    assert outcome.answered and "The ends do not differ" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "one range of commits"),
        (["HEAD~1...HEAD"], "one range of commits"),
        (["v9..HEAD"], "v9, in v9..HEAD, names no commit"),
        (["HEAD..HEAD~1"], "must be an ancestor"),
        (["HEAD~1..", "env.revision=main"], "Remove env.revision"),
        (["HEAD~1..", "seed=1,2"], "only the commit may vary"),
        (["HEAD~1..", "bisect.metric=speed"], "time or memory"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    for _ in range(2):
        git("commit", "-qm", "A change", "--allow-empty")
    with pytest.raises(UserError, match=said):
        Bisect(Request([*words, *FAKE]))
