"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC
from functools import partial
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib import style

from mlbench.core.config import show
from mlbench.report import causes, charts, text
from mlbench.report.table import Tabulate
from mlbench.report.text import UNPAIRED, by_sweep, titles, with_total
from mlbench.results.rows import Result, frame_errors, only_measured

_CHARTS = {
    "Causes": (
        charts.causes,
        "The lines that explain a difference, or for one point those that cost the most.",
    ),
    "Predicted memory": (
        charts.predicted_memory,
        "What each step would hold at its peak. The limit must also leave room for the allocator, "
        "a GPU's context and an error in the prediction.",
    ),
    "Scaling": (
        charts.scaling,
        "Right of 1, the ranks together do more than one rank. Each line is a row's interval.",
    ),
    "Ratios": (
        charts.ratios,
        "Left of 1 is faster than the baseline. Each line is a row's interval.",
    ),
    "Time and memory": (
        charts.costs,
        "The time of a step, and the most that live tensors held.",
    ),
    "Phases": (charts.phases, "Where each step's time goes."),
    "Time against drift": (charts.drift, "What a faster step costs in its output."),
    "Timings by round": (
        charts.rounds,
        "A busy neighbour slows the points of a round together.",
    ),
}
# Text stays text, which is smaller and lets the browser find a font for any script.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "mlbench"}


def page(results: Sequence[Result], problems: Sequence[str], table_of: Tabulate) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else text.printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sweeps = [_sweep(name, own, table_of) for name, own in by_sweep(results).items()]
    template = templates.get_template("page.html.jinja")
    return template.render(sweeps=sweeps, problems=problems, unpaired=UNPAIRED)


def _sweep(name: str, results: Sequence[Result], table_of: Tabulate) -> dict[str, Any]:
    faults = []

    def part(what: str, make: Callable[[Sequence[Result]], Any]) -> Any:
        try:
            return make(results)
        except Exception as error:  # an odd value in a record must not cost a sweep its report
            faults.append(f"{what} could not be shown: {type(error).__name__}: {error}")
            return None

    plots = [
        {"title": title, "caption": caption, "svg": svg}
        for title, (chart, caption) in _CHARTS.items()
        if (svg := part(title, partial(_svg, chart)))
    ]
    commands = [result.record.sweep.command for result in results]
    return {
        "name": name,
        "started": f"{results[0].values['started'].astimezone(UTC):%Y-%m-%d %H:%M} UTC",
        "size": text.count(len(results), "point"),
        "table": part("The table", table_of),
        "plots": plots,
        "causes": part("The causes", causes.accounts) or [],
        "frames": part("Errors by frame", _frames) or [],
        "tracebacks": part("Tracebacks", _tracebacks) or {},
        "profiles": part("Profiles", _profiles) or [],
        "environment": part("The environment", _environment) or {},
        "commands": list(dict.fromkeys(filter(None, commands))),
        "faults": faults,
    }


def _svg(chart: Callable[[Sequence[Result]], Any], results: Sequence[Result]) -> Markup | None:
    """The chart in base 64, for an image, in which nothing can run or clash with the page."""
    with style.context(["default", _SVG]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that only the browser needs
        if (figure := chart(results)) is None:
            return None
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return Markup(base64.b64encode(image.getvalue()).decode())


def _frames(results: Sequence[Result]) -> list[dict[str, Any]]:
    """A table for each point but the baselines, which are compared with themselves."""
    names, tables = titles(results), []
    for result in only_measured(results):
        if not result.record.baseline or not (frames := frame_errors(result)):
            continue
        hidden = {name for name, own in result.record.column_styles.items() if not own.shown}
        found = dict.fromkeys(name for frame in frames for name in frame if name not in hidden)
        columns = [name for name in found if not name.endswith("_reason")]
        reasons = [frame[name] for frame in frames for name in frame if name.endswith("_reason")]
        tables.append(
            {
                "title": names[result],
                "headers": [name.replace("_", " ") for name in columns],
                "rows": [[with_total(result, frame, name) for name in columns] for frame in frames],
                "notes": [f"{text.UNKNOWN} means that {why}" for why in dict.fromkeys(reasons)],
            }
        )
    return tables


def _tracebacks(results: Sequence[Result]) -> dict[str, list[str]]:
    """The lines of each distinct traceback, by the points that raised it."""
    whose = defaultdict(list)
    for result, title in titles(results).items():
        if result.record.status == "error" and result.record.traceback:
            whose[result.record.traceback].append(title)
    return {
        first + (f" and {len(rest)} more" if rest else ""): traceback.splitlines()
        for traceback, (first, *rest) in whose.items()
    }


def _profiles(results: Sequence[Result]) -> list[dict[str, Any]]:
    names, profiles = titles(results), []
    for result in only_measured(results):
        if not (profile := result.record.profile):
            continue
        rows = [
            (o.name, f"{o.share:.0%}", text.number(o.self_ms), f"{o.calls_per_step:g}")
            for o in profile.operators
        ]
        trace = profile.trace and f"Trace: {result.path.parent.name}/{profile.trace}"
        note = trace or f"No trace: {profile.reason}"
        if profile.note:
            note += f". {profile.note}"
        profiles.append({"title": names[result], "operators": rows, "note": note})
    return profiles


def _environment(results: Sequence[Result]) -> dict[str, str]:
    """Every value that a field took: a resumed sweep may have met several machines."""
    seen: dict[str, dict[str, None]] = defaultdict(dict)
    for result in results:
        own = result.record.environment
        memory, commit = own.memory_bytes, own.git_commit
        fields = {
            "machine": own.machine,
            "platform": own.platform,
            "GPU": own.gpu,
            "CPU": own.cpu,
            "cores": own.cpus,
            "CPU quota": own.cpu_quota,
            "threads": own.threads,
            "memory": memory and f"{text.number(memory / 2**30)} GiB",
            **own.versions,
            "git commit": commit and commit + (" with changes" if own.git_dirty else ""),
        }
        for name, value in fields.items():
            if value is not None:
                seen[name][show(value)] = None
    return {name: "; ".join(values) for name, values in seen.items()}
