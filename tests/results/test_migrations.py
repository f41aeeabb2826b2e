"""The fixtures were written by the releases. Never regenerate them: later ones must open them."""

import io
import re

import pandas as pd
import pytest
from places import FIXTURES

import mlbench
from mlbench.modes import table_of
from mlbench.report import plots
from mlbench.report.formats import csv, markdown
from mlbench.report.page import page
from mlbench.results.rows import read

RELEASED = sorted(path.name for path in FIXTURES.glob("format_v*"))
# These are summed up from the saved rounds by today's method. The rest is as it was saved.
SUMMED_UP = re.compile(r"_ms$|_per_s$|(?<!memory_)ratio|verdict|efficiency|_pct$|hours")
INTERVAL = re.compile(r"_low$|_high$|verdict|_reason$")


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_folder_opens_whole(name):
    results, problems = read(FIXTURES / name)
    assert not problems and "could not be shown" not in page(results, problems, table_of)
    saved = pd.read_csv(FIXTURES / name / "summary.csv")
    rows = pd.read_csv(io.StringIO(csv(results)))[saved.columns]
    kept = [column for column in saved if not SUMMED_UP.search(column)]
    pd.testing.assert_frame_equal(rows[kept], saved[kept], rtol=1e-9)
    figures = [c for c in saved if c not in kept and not INTERVAL.search(c)]
    pd.testing.assert_frame_equal(rows[figures], saved[figures], rtol=0.1)


def test_a_row_of_format_1_says_what_it_lacks_and_keeps_its_warning():
    folder = FIXTURES / "format_v1_bptt"
    results, _ = read(folder)
    assert "kept no single step's time" in " ".join(table_of(results).heading)
    released = (folder / "table.md").read_text(encoding="utf-8")
    assert released.splitlines()[-1] in markdown(results, table_of)
    label = plots.drift(folder).axes[0].get_xlabel()
    assert label == "grad_cosine (1 is the baseline's gradient)"


def test_the_counts_of_format_2_are_summed_over_its_ranks():
    one, two = (result.record for result in read(FIXTURES / "format_v2_ranks")[0])
    assert (one.counts, two.counts) == ({"samples": 2}, {"samples": 4})
    assert two.baseline.counts == one.counts and two.flops.flops == 2 * one.flops.flops


def test_a_search_and_an_estimate_of_format_2_keep_their_answers():
    rows = mlbench.load(FIXTURES / "format_v2_tune")
    assert list(rows.batch_size[rows.best]) == list(rows.batch_size[rows.largest]) == [8]
    search, estimate = (
        table_of(read(FIXTURES / f"format_v2_{n}")[0]) for n in ("tune", "estimate")
    )
    assert search.to_paste == ["Overrides to paste: +sweep.batch_size=8"]
    assert "fits in 1 GiB is 4096" in estimate.answer[0]
