"""From planted charges to causes."""

import random
from types import SimpleNamespace

import pytest

from mlbench.core.protocol import LOADER_WAIT, Charge, Lines
from mlbench.results import causes
from mlbench.results.causes import Watched

MIB = 2**20
BASE = {"x = first(x)": 30, "y = second(x)": 50, "optimizer.step()": 20}


def charges(source, amounts, noise=lambda: 1):
    """A key is a line's text, or the texts of a stack. After a # comes the library's function."""
    found = []
    for key, amount in amounts.items():
        *outer, (last, _, inside) = (text.partition("#") for text in key.split(" > "))
        texts = [text for text, _, _ in outer] + [last]
        stack = [("train.py", source.index(text) + 1, "f") for text in texts]
        found.append(Charge(stack, inside, amount * noise()))
    return found


def side(time, source=None, loader=None, peak=None, reads=None, seed=0, settings=None):
    rng = random.Random(seed)
    keys = [*time, *(loader or {}), *(peak or {}), *(reads or {})]
    texts = [text.partition("#")[0] for key in keys for text in key.split(" > ")]
    source = source or list(dict.fromkeys(texts))
    watched = Watched(sources={"train.py": "\n".join(source)})
    for _ in range(12):
        pace = rng.uniform(0.5, 2)

        def noise(pace=pace):
            return pace * rng.gauss(1, 0.03)

        watched.sampled.append(
            Lines(1, {}, charges(source, time, noise), charges(source, loader or {}, noise))
        )
    for index in range(1, 5):
        held = charges(
            source, {k: MIB * (v(index) if callable(v) else v) for k, v in (peak or {}).items()}
        )
        lines = Lines(2, peak_bytes=held, live_bytes=held, settings=settings or {})
        lines.host_reads, lines.parts = charges(source, reads or {}), {"other": index}
        watched.inspected.append(lines)
    return watched


@pytest.fixture
def explain(monkeypatch):
    def explain(old, new, ratio, width=0.02, peaks=(100, 100)):
        row = {"step_ms": 100 * ratio, "ratio": ratio, "peak_mib": peaks[1]}
        row |= {"ratio_low": ratio / (1 + width), "ratio_high": ratio * (1 + width)}
        monkeypatch.setattr(causes, "metrics", lambda record: row)
        timing = SimpleNamespace(sets=[SimpleNamespace(recompiled=0)])
        record = SimpleNamespace(
            baseline=old and SimpleNamespace(peak_bytes=peaks[0] * MIB),
            memory=SimpleNamespace(peak_bytes=peaks[1] * MIB),
            timing=timing,
            paired_timing=timing,
        )
        return causes.explain(record, new, old)

    return explain


def sources(found, kind="time"):
    return [cause.source for cause in found.of(kind)]


def test_a_new_line_has_a_baseline_of_0_and_the_lines_that_it_moved_are_no_cause(explain):
    found = explain(side(BASE), side({"gc.collect()": 25} | BASE, seed=1), 1.25)
    [cause] = found.causes
    assert (cause.line, cause.source, cause.baseline) == (1, "gc.collect()", 0)
    assert cause.change == pytest.approx(25, rel=0.03) and found.totals["time"] == pytest.approx(25)
    assert 20 < cause.change_low < 25 < cause.change_high < 30


def test_lines_that_were_swapped_or_renamed_are_matched(explain):
    new = {"optimizer.step()": 20, "out = second(x)": 50, "x = first(x)": 42}
    [cause] = explain(side(BASE), side(new, seed=1), 1.12).causes
    assert cause.line == 3 and cause.baseline == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize("width", [0.01, 0.1])
def test_a_rewrite_that_costs_nothing_names_nothing(explain, width):
    new = {"a = p(q)": 45, "return r(s)": 35, "optimizer.step()": 20}
    assert explain(side(BASE), side(new, seed=1), 1.005, width).causes == []


def test_intervals_cover_and_equal_sides_name_nothing_whatever_the_ratio_reads(explain):
    rng, covered, named = random.Random(0), 0, 0
    for seed in range(60):
        error = rng.gauss(1, 0.01)
        named += bool(explain(side(BASE, seed=seed), side(BASE, seed=-seed - 1), error).causes)
        slower = side(BASE | {"y = second(x)": 70}, seed=seed + 100)
        first = explain(side(BASE, seed=seed), slower, 1.2 * error).causes[0]
        covered += first.change_low < 20 < first.change_high
    assert named == 0 and covered >= 57


def test_a_helper_that_is_called_anew_has_its_caller(explain):
    old = BASE | {"setup() > total = add(all)": 1}
    new = old | {"check() > total = add(all)": 30}
    [cause] = explain(side(old), side(new, seed=1), 1.3).causes
    assert (cause.source, cause.caller) == ("total = add(all)", "train.py:6")


def test_a_caller_that_adds_to_many_lines_is_the_cause_and_a_mere_wrapper_is_not(explain):
    model = {"a = f(x)": 30, "b = g(a)": 35, "c = h(b)": 35}
    old = {f"run(x) > {line}": ms for line, ms in model.items()}
    twice = old | {f"evaluate(model) > {line}": ms / 2 for line, ms in model.items()}
    assert sources(explain(side(old), side(twice, seed=1), 1.5)) == ["evaluate(model)"]
    wrapped = {f"main() > {line}": ms for line, ms in old.items()} | {"main() > wait()": 20}
    assert sources(explain(side(old), side(wrapped, seed=1), 1.2)) == ["wait()"]


def test_an_edit_that_makes_no_call_gets_the_time_that_shows_below_it(explain):
    source = ["x = first(x)", "seen = index in big", "y = second(x)", "optimizer.step()"]
    new = side(BASE | {"y = second(x)": 65, "optimizer.step()": 35}, source, seed=1)
    [cause] = explain(side(BASE), new, 1.3).causes
    assert (cause.line, cause.baseline, cause.change) == (2, 0, pytest.approx(30, rel=0.05))


def test_a_loaders_line_stands_for_the_wait_and_gets_no_more_than_the_step_felt(explain):
    wait = f"for batch in loader:#{LOADER_WAIT}"
    old = side(BASE | {wait: 0.1}, loader={"read()": 60})
    new = side(BASE | {wait: 40}, loader={"read()": 60, "blur()": 500}, seed=1)
    [cause] = explain(old, new, 1.4).causes
    assert cause.source == "blur()" and cause.change == pytest.approx(40)
    assert sources(explain(old, new, 1.4, width=2)) == ["blur()"]
    alone = explain(None, new, 1).of("time")
    assert [c.value for c in alone if c.source == "blur()"] == [pytest.approx(25.5, rel=0.05)]


def test_the_library_function_that_changed_is_named(explain):
    old = {"fit()#forward": 70, "fit()#clip_grad_norm_": 30}
    [cause] = explain(side(old), side(old | {"fit()#clip_grad_norm_": 60}, seed=1), 1.3).causes
    assert cause.inside == "clip_grad_norm_"


def test_the_end_of_an_epoch_is_weighed_by_its_length(explain):
    new = side(BASE, [*BASE, "validate()"], seed=1)
    for one in new.sampled:
        one.time_ms = charges(list(BASE), BASE)
    new.ends, new.epoch_steps = (
        [Lines(6, {}, charges([*BASE, "validate()"], {"validate()": 5e4}))],
        1000,
    )
    [cause] = explain(side(BASE), new, 1.5).causes
    assert cause.source == "validate()" and cause.change == pytest.approx(50)


def test_memory_that_grows_host_reads_and_a_setting(explain):
    old = side(BASE, peak={"x = first(x)": 100}, reads={"log(x)": 1}, settings={"threads": ["2"]})
    new = side(
        BASE,
        [*BASE, "log(x)", "keep(y)", "y.item()", "torch.set_num_threads(1)"],
        peak={"x = first(x)": 100, "keep(y)": lambda index: 6 * index},
        reads={"log(x)": 1, "y.item()": 14},
        settings={"threads": ["1"]},
    )
    found = explain(old, new, 1, peaks=(100, 124))
    [memory], [reads], [setting] = map(found.of, ["memory", "host_reads", "setting"])
    assert (memory.source, memory.change) == ("keep(y)", 24) and "by 3 MiB" in memory.note
    assert (reads.source, reads.change, found.totals["host_reads"]) == ("y.item()", 7, 7)
    assert (setting.function, setting.baseline, setting.value, setting.line) == ("threads", 2, 1, 7)


def test_a_run_that_failed_leaves_its_kinds_unknown(explain):
    new = side(BASE | {"wait()": 50})
    new.inspected, new.reasons = [], {"tensors": "it broke"}
    found = explain(side(BASE), new, 1.5)
    assert sources(found) == ["wait()"] and "it broke" in found.reasons["host_reads"]
    assert "host_reads" not in found.totals


def test_a_large_saving_is_named_after_the_causes(explain):
    new = side({"x = first(x)": 30, "think(more)": 70, "optimizer.step()": 20}, seed=1)
    found = explain(side(BASE), new, 1.2).causes
    assert [round(cause.change, -1) for cause in found] == [70, -50]


def test_an_unclear_row_names_only_edits_that_add_time(explain):
    drifted = side(BASE | {"x = first(x)": 36}, seed=1)
    assert explain(side(BASE), drifted, 1.06, width=0.07).causes == []
    split = {"x = first(x)": 30, "h = act(u)": 5, "y = second(h)": 45, "optimizer.step()": 20}
    assert explain(side(BASE), side(split, seed=1), 1, width=0.3).causes == []
    slower = side(BASE | {"wait()": 10}, seed=1)
    assert sources(explain(side(BASE), slower, 1.1, width=0.3)) == ["wait()"]


def test_on_an_unclear_row_the_unedited_lines_tell_the_pace(explain):
    edited = {"x = first(x, wide)": 90, "y = second(x)": 50, "optimizer.step()": 20}
    [cause] = explain(side(BASE), side(edited, seed=1), 1.2, width=3).of("time")
    assert cause.change == pytest.approx(60, rel=0.05)


def test_a_line_that_was_only_split_is_no_cause_in_the_noise(explain):
    split = {"x = first(x)": 30, "z = x.relu()": 12, "y = second(z)": 43, "optimizer.step()": 20}
    assert explain(side(BASE), side(split, seed=1), 1.08, width=1).of("time") == []
