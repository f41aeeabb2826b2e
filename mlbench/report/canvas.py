"""A figure narrow enough for a phone, built from the top down.

Sizes are in inches and fixed, because matplotlib's layout engines double the time to draw.
"""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from mlbench.report.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288"]
PALETTE += ["#999933", "#882255", "#444444"]
GREY, RED = "#6b7280", "#c62828"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $x$ is text
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "lines.markersize": 5,
    "lines.linewidth": 1.3,
}
RING = "ring"  # a marker for `key`
NAMED_ROWS = 24  # more go by their number in the table

_WIDTH, _RIGHT = 4.4, 0.2
_LINE = 0.16
_CHARACTERS = 56  # in a line


class Canvas(Figure):
    def __init__(self) -> None:
        super().__init__(figsize=(_WIDTH, 1), facecolor="white")
        self.set_layout_engine("none")
        self._used = 0.05
        self._boxes: dict[Axes, tuple[float, float, float]] = {}

    def panel(self, height: float, left: float = 0.75, below: float = 0.5) -> Axes:
        axes = self.add_axes((0, 0, 1, 1))
        self._boxes[axes] = (left, self._used, height)
        self._used += height + below
        self.set_figheight(self._used)
        for each, (margin, top, tall) in self._boxes.items():
            bottom, wide = 1 - (top + tall) / self._used, 1 - (margin + _RIGHT) / _WIDTH
            each.set_position((margin / _WIDTH, bottom, wide, tall / self._used))
        return axes

    def rows(self, names: Sequence[str], xlabel: str) -> Axes:
        """A panel in which row n lies at y = n, from 1, under its name if there are few."""
        if len(names) > NAMED_ROWS:
            axes = self.panel(min(6, 2 + 0.02 * len(names)))
            number_rows(axes, len(names))
        else:
            wrapped = [_wrapped(name) for name in names]
            height = 0.26 + _LINE * max(map(len, wrapped))
            axes = self.panel(height * len(names), left=0.2)
            edge = 0.13 / height
            axes.set(yticks=[], ylim=(len(names) + edge, edge))
            axes.spines["left"].set_visible(False)
            at, behind = axes.get_yaxis_transform(), {"fc": "white", "lw": 0, "pad": 0.5}
            for row, lines in enumerate(wrapped, 1):
                y = row - 0.09 / height
                axes.text(0, y, "\n".join(lines), transform=at, va="bottom", bbox=behind)
        axes.set_xlabel(label(xlabel))
        axes.grid(axis="x")
        return axes

    def key(self, entries: Sequence[tuple[str, str, str]]) -> None:
        """A legend, from each entry's name, colour and marker."""
        if not entries:
            return
        wrapped = [_wrapped(name, _CHARACTERS - 4) for name, _, _ in entries]
        widest = max(len(line) for lines in wrapped for line in lines)
        columns = min(len(entries), max(1, _CHARACTERS // (widest + 6)))
        lines = -(-sum(map(len, wrapped)) // columns)
        axes = self.panel(0.175 * lines, left=0.15, below=0.1)
        axes.set_axis_off()
        axes.legend(
            [_handle(colour, marker) for _, colour, marker in entries],
            ["\n".join(lines) for lines in wrapped],
            loc="upper left",
            ncols=columns,
            frameon=False,
            borderaxespad=0,
            borderpad=0,
            handlelength=1,
            handletextpad=0.4,
            labelspacing=0.35,
            columnspacing=1.2,
        )

    def _repr_png_(self) -> bytes:
        """Without pyplot, a notebook does not know how to show a figure."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130)
        return image.getvalue()


def number_rows(axes: Axes, rows: int) -> None:
    axes.set(ylim=(rows + 1, 0), ylabel="row of the table")
    ticks = MaxNLocator(10, steps=[1, 2, 5, 10], integer=True).tick_values(1, rows)
    axes.set_yticks([1, *(tick for tick in ticks if 1 < tick <= rows)])


def scale(axis: Axis, values: Sequence[float], from_zero: bool = True) -> None:
    """Logarithmic where a linear axis would flatten the smaller values. Call it after drawing."""
    axes: Any = axis.axes
    name = "x" if axis is axes.xaxis else "y"
    low, high = min(values, default=0), max(values, default=0)
    if low > 0 and high > 20 * low:
        axes.set(**{f"{name}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 3), numticks=8))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if from_zero:
            axes.set(**{f"{name}lim": (0, 1.08 * high or 1)})
    axis.set_major_formatter(lambda value, _: f"{value:,g}")


def label(text: str, most: int = _CHARACTERS) -> str:
    """Long values, such as paths, tend to differ at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[-(most - most // 3 - 1) :]}"


def _handle(colour: str, marker: str) -> Line2D:
    if marker == RING:
        return Line2D([], [], color=colour, marker="o", mfc="none", ms=7, ls="")
    return Line2D([], [], color=colour, marker=marker, ls="")


def _wrapped(text: str, width: int = _CHARACTERS) -> list[str]:
    return textwrap.wrap(label(text, 2 * width), width, break_on_hyphens=False) or [""]
