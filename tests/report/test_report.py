import base64
import copy
import csv
import io
import json
import random
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hatchling.builders.wheel import WheelBuilder
from markdown_it import MarkdownIt
from places import ROOT
from report_support import grid, point, point_id, print_table, record_file, save

import mlbench
from mlbench.cli.report import main
from mlbench.core.errors import UserError
from mlbench.modes import table_of
from mlbench.report import charts, plots
from mlbench.report.page import page
from mlbench.results import columns
from mlbench.results.metrics import metrics
from mlbench.results.rows import read

HOSTILE = ["<script>alert(1)</script>", "a|b", "$x$", "$\\nope{$", "=1+1", "*a* _b_ [c](d) `e`"]
HOSTILE += ['"&amp;\\', "日本語"]


class Html(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links, self.rows = set(), [], [], []
        self._in_cell = False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._in_cell = True
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.texts.append(data)
        if self._in_cell:
            self.rows[-1][-1] += data

    @property
    def text(self):
        return "".join(self.texts)

    def column(self, header):
        return [row[self.rows[0].index(header)] for row in self.rows[1:]]

    def plots(self):
        """The texts in each."""
        images = [link.partition(",")[2] for link in self.links if link.startswith("data:")]
        trees = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
        return [[text.text for text in tree.findall(".//{*}text")] for tree in trees]


def report(folder):
    assert main([str(folder)]) == 0
    return Html((folder / "report.html").read_text(encoding="utf-8"))


def printed(capsys, kind, *folders):
    assert main([*map(str, folders), "--format", kind]) == 0
    return capsys.readouterr().out


@pytest.fixture
def sweep(tmp_path):
    fast = point({"size": 2}, [0.495, 0.5, 0.505], 2, drift={"drift_max": 0.25}, busy=(3, 4))
    fast["warnings"] = [{"kind": "workload", "text": "The loss is NaN."}]
    failed = point({"size": 4}, status="error", reason="ValueError: no")
    failed["traceback"] = "Traceback:\n  line 7\nValueError: no"
    skipped = point({"size": 8}, status="skipped", reason="needs a GPU")
    base = point({"size": 1}, drift={"drift_max": 0.0})
    return save(tmp_path / "sweep", base, fast, failed, skipped)


@pytest.fixture
def hostile(tmp_path):
    points = [
        point({"v": text}, drift={"drift_max": i / 10}, phases=[text])
        for i, text in enumerate(HOSTILE)
    ]
    points[0]["facts"] = {"@fact": "-2+3", "signed": -1.5}
    points[1]["warnings"] = [{"kind": "workload", "text": HOSTILE[0]}]
    points.append(point({"v": "x\ny\x1b"}, status="error", reason=HOSTILE[0]))
    points[-1]["traceback"] = HOSTILE[0]
    return save(tmp_path / "hostile", *points)


def test_the_page_has_every_part_in_order_and_needs_no_network(sweep):
    html = report(sweep)
    parts = ["size=2 is fastest", "Ratios", "Time and memory", "Phases", "Time against drift"]
    parts += ["Timings by round", "Table", "size=4: error: ValueError: no", "needs a GPU", "line 7"]
    parts += ["The loss is NaN.", "bench-7", "python -m mlbench workload=custom -m"]
    places = [html.text.index(part) for part in parts]
    assert places == sorted(places)
    assert html.column("ratio") == ["1", "0.500", "–", "–"]
    assert html.column("verdict") == ["baseline", "faster", "error", "skipped"]
    assert {"size=4: error", "size=8: skipped"} <= set(html.plots()[0])
    assert all(link.startswith(("data:", "#")) for link in html.links)
    assert not {"script", "link"} & html.tags
    assert (sweep / "summary.csv").is_file()


def test_one_point(tmp_path):
    html = report(save(tmp_path, point({"size": 1}, phases=())))
    assert "A step takes 10.0 ms and holds 8.00 MiB" in html.text
    assert len(html.plots()) == 2  # time and memory, and rounds
    assert "could not" not in html.text


def test_no_point_was_measured(tmp_path):
    html = report(save(tmp_path, point({"size": 1}, status="interrupted", reason="stopped")))
    assert (html.plots(), html.column("verdict")) == ([], ["interrupted"])
    assert "could not" not in html.text


def test_200_points_are_all_in_the_table_and_do_not_crowd_the_plots(tmp_path):
    html = report(grid(tmp_path))
    assert html.column("#") == [str(n) for n in range(1, 201)]
    assert html.column("verdict").count("oom") == 10
    assert [len(texts) < 40 for texts in html.plots()] == [True] * 5
    assert (tmp_path / "report.html").stat().st_size < 1_000_000


def test_operators_and_damaged_records_are_named(sweep):
    record = json.loads(record_file(sweep, 1).read_text())
    operator = {"name": "aten::mm", "share": 0.75, "self_ms": 1.5, "calls_per_step": 3.0}
    record["profile"] = {"trace": "trace.json", "operators": [operator]}
    record_file(sweep, 1).write_text(json.dumps(record))
    record_file(sweep, 3).write_text("{")
    html = report(sweep)
    assert ["aten::mm", "75%", "1.50", "3"] in html.rows
    assert f"{record_file(sweep, 3)} is damaged" in html.text


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node[:1])
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def test_odd_values_never_cost_the_page(sweep):
    path, chance = record_file(sweep, 1), random.Random(0)
    clean = json.loads(path.read_text())
    for *parents, key in chance.sample(list(places(clean)), 12):
        node = record = copy.deepcopy(clean)
        for parent in parents:
            node = node[parent]
        node[key] = chance.choice([None, "x", -1, float("nan"), float("inf"), [], {}, 1e308])
        path.write_text(json.dumps(record))
        assert "To reproduce it" in page(*read(sweep), table_of)


def test_a_part_that_cannot_be_shown_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "Canvas", lambda: 1 / 0)
    html = report(save(tmp_path, point({"size": 1})))
    assert "Phases could not be shown: ZeroDivisionError" in html.text
    assert html.column("step ms") == ["10.0"]


@pytest.mark.parametrize("broken", [{1}, {2}, {1, 2, 3}])
def test_a_fault_in_our_arithmetic_keeps_the_row(tmp_path, monkeypatch, capsys, broken):
    def faulty(record):
        return 1 / 0 if record.config["sweep"]["size"] in broken else metrics(record)

    monkeypatch.setattr(columns, "metrics", faulty)
    save(tmp_path, *(point({"size": n}, drift={"gap": n - 1.0}) for n in (1, 2, 3)))
    reason = "mlbench could not sum it up (ZeroDivisionError: division by zero)"
    with pytest.warns(UserWarning, match="is intact"):
        table, timings = mlbench.load(tmp_path), mlbench.load_timings(tmp_path)
    assert list(table.status) == ["ok"] * 3 and len(timings) == 18
    assert set(table["size"][table.step_ms.isna()]) == broken
    assert set(table["size"][table.reason == reason]) == broken

    html = report(tmp_path)
    assert html.column("verdict").count("no summary") == len(broken)
    assert "could not be shown" not in html.text and "damaged" not in html.text
    print_table(read(tmp_path)[0])
    assert "mlbench could not sum up" in capsys.readouterr().out
    for kind in ("md", "csv", "json"):
        assert reason in printed(capsys, kind, tmp_path)
    assert main([str(tmp_path), "--max-ratio", "2"]) == 3
    assert reason in capsys.readouterr().out


def test_hostile_text_stays_text_in_the_page_and_its_plots(hostile):
    html = report(hostile)
    assert "script" not in html.tags
    assert html.column("v") == [*HOSTILE, "x\\ny\\x1b"]
    _, _, phases, drift, rounds = html.plots()
    assert set(HOSTILE) <= set(phases)
    assert {f"v={text}" for text in HOSTILE} <= set(phases) & set(drift) & set(rounds)


def test_markdown_renders_to_the_same_text(hostile, capsys):
    source = printed(capsys, "md", hostile)
    html = Html(MarkdownIt("commonmark").enable("table").render(source))
    assert html.column("v") == [*HOSTILE, "x\\ny\\x1b"]
    assert html.tags == {"table", "thead", "tbody", "tr", "th", "td", "ul", "li", "p", "code"}
    assert not re.search(r"(?<!\\)\$", source)
    assert not (hostile / "report.html").exists()


def test_csv_holds_no_formula(hostile, capsys):
    rows = list(csv.DictReader(io.StringIO(printed(capsys, "csv", hostile))))
    assert [row["v"] for row in rows[:5]] == [*HOSTILE[:4], "'=1+1"]
    assert (rows[0]["'@fact"], rows[0]["signed"], rows[0]["params"]) == ("'-2+3", "-1.5", "10")
    assert "'=1+1_ms" in rows[0]


def test_json_is_strict_and_exact(tmp_path, capsys):
    base = point({"v": "=1+1"}) | {"facts": {"tiny": 1.23456789e-20, "loss": float("inf")}}
    save(tmp_path, base, point({"v": "x"}, status="oom", reason="full"))
    first, second = json.loads(printed(capsys, "json", tmp_path), parse_constant=pytest.fail)
    assert (first["v"], first["tiny"], first["loss"]) == ("=1+1", 1.23456789e-20, None)
    assert (first["params"], first["under_load"], first["step_ms"]) == (10, False, 10)
    assert first["started"] == "2026-01-02T03:04:05+00:00"
    assert (second["status"], second["step_ms"], second["params"]) == ("oom", None, None)


def test_output_takes_its_format_from_its_suffix(sweep, tmp_path, capsys):
    for kind in ("md", "csv", "json"):
        path = tmp_path / "new" / f"table.{kind}"
        assert main([str(sweep), "--output", str(path)]) == 0
        assert path.read_bytes().decode() == printed(capsys, kind, sweep)
    with pytest.raises(UserError, match="Cannot write to"):
        main([str(sweep), "--format", "md", "--output", str(tmp_path)])


def test_several_sweeps_keep_their_own_verdicts_and_reports(sweep, tmp_path, monkeypatch, capsys):
    other = save(tmp_path / "other", point({"n": 1}), point({"n": 2}, [0.5] * 3))
    (sweep / "report.html").write_text("its own")
    monkeypatch.chdir(sweep)
    assert main([".", str(other)]) == 0
    text = Html((sweep / "mlbench-report.html").read_text(encoding="utf-8")).text
    assert "not paired" in text
    assert "n=2 is fastest: 0.500×" in text
    assert "size=2 is fastest" in text
    assert "size=null" not in text
    assert "not paired" in printed(capsys, "md", sweep, other)
    assert len(json.loads(printed(capsys, "json", tmp_path))) == 6
    for paths in ([".", str(other)], [str(other)], [point_id(1)]):
        for name in ("report.html", "summary.csv", "sweep.json", f"{point_id(0)}/result.json"):
            with pytest.raises(UserError, match="a sweep's own file"):
                main([*paths, "--output", name])
    assert main([f"{point_id(1)}/result.json"]) == 0
    assert (sweep / "report.html").read_text() == "its own"


def test_the_command_imports_neither_torch_nor_pyplot(sweep):
    command = [sys.executable, "-X", "importtime", "-m", "mlbench", "report", sweep]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "pandas" in imported and not {"torch", "matplotlib.pyplot"} & imported
    assert (sweep / "report.html").is_file()


def test_the_template_ships_in_the_wheel():
    files = WheelBuilder(str(ROOT)).recurse_included_files()
    assert "mlbench/report/page.html.jinja" in {file.distribution_path for file in files}


def drawn(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_the_plots_draw_the_known_values(sweep):
    axes = plots.ratios(sweep).axes[0]
    assert [[pytest.approx(0.5, abs=1e-4), 2]] in drawn(axes)
    # exp(log(0.5) ± 5.017 × 0.01 ÷ √3)
    (interval,) = axes.collections[0].get_segments()
    assert interval[:, 0] == pytest.approx([0.4783, 0.5227], abs=1e-4)

    time, memory = (drawn(axes)[0] for axes in plots.costs(sweep).axes[:2])
    assert (time[:2], memory[:2]) == ([[1, 10], [2, 5]], [[1, 8], [2, 16]])

    bars = [part.get_paths()[0].get_extents() for part in plots.phases(sweep).axes[0].collections]
    assert [(bar.x0, bar.x1) for bar in bars] == [(0, 2.5), (2.5, 7.5), (7.5, 10)]

    assert drawn(plots.drift(sweep).axes[0]) == [[[0, 10]], [[0.25, 5]]]
    assert drawn(plots.rounds(sweep).axes[0])[-1] == [[3, 5], [4, 5]]  # the busy ones


def test_drift_is_drawn_against_the_ideal_that_the_workload_declares(tmp_path):
    styles = {"column_styles": {"overlap": {"ideal": 1, "ideal_means": "1 is all of it"}}}
    points = [point({"n": n}) | styles | {"facts": {"overlap": 1 / n}} for n in (1, 2)]
    axes = plots.drift(save(tmp_path, *points)).axes[0]
    assert axes.get_xlabel() == "overlap (1 is all of it)"
    assert drawn(axes) == [[[1, 10]], [[0.5, 10]]]


def test_null_is_a_place_on_the_axis(tmp_path):
    save(tmp_path, *(point({"window": window}) for window in (None, 5, 1)))
    labels = plots.costs(tmp_path).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["1", "5", "null"]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_plot_shows_in_a_notebook_whatever_its_text(hostile):
    for figure in (plots.phases(hostile), plots.costs(hostile, axis="v")):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_plots_take_rows_of_a_dataframe(sweep):
    table = mlbench.load(sweep)
    assert drawn(plots.drift(table[table["size"] == 2]).axes[0]) == [[[0.25, 5]]]
    table.attrs.clear()
    with pytest.raises(UserError, match="Give the sweep's folder"):
        plots.drift(table)


def test_a_plot_says_why_it_cannot_be_drawn(sweep, tmp_path):
    alone = save(tmp_path / "alone", point({"size": 1}, phases=()))
    for plot in (plots.ratios, plots.phases, plots.drift):
        with pytest.raises(UserError, match="nothing to plot"):
            plot(alone)
    with pytest.raises(UserError, match="not paired"):
        plots.ratios(tmp_path)
    with pytest.raises(UserError, match="has no 'depth'"):
        plots.costs(sweep, axis="depth")
