"""Write a copy of a SmolVLA checkpoint with 16-bit weights."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlbench.run.progress import Progress

_DTYPES = ("fp16", "bf16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="the checkpoint's folder, which is only read")
    parser.add_argument("destination", metavar="DST", help="a folder that does not exist yet")
    parser.add_argument("--dtype", required=True, choices=_DTYPES)
    parser.add_argument("--all", action="store_true", help="convert 16-bit weights too")


def main(options: argparse.Namespace, progress: Callable[[], Progress]) -> int:
    from mlbench.models.smolvla import cast  # it imports torch, which --help must not wait for

    destination = Path(options.destination).expanduser().absolute()
    summary = cast.cast(Path(options.source).expanduser(), destination, options.dtype, options.all)
    print("\n".join(_describe(summary, destination, cast.SUMMARY_FILE)))
    return 0


def _describe(summary: dict[str, Any], destination: Path, summary_file: str) -> Iterator[str]:
    def tensors(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "none"

    yield f"Wrote {destination}, with these figures in {summary_file}."
    yield f"  tensors converted to {summary['dtype']}: {tensors(summary['converted'])}"
    yield f"  tensors left: {tensors(summary['left'])}"
    yield "  normalisation statistics: left as they were"
    yield (
        f"  bytes of weights: {summary['bytes_before']:,} before, {summary['bytes_after']:,} after"
    )
    yield "  the source is unchanged"
    before = summary["parameters_before"]
    narrow = sum(before.get(kind, 0) for kind in _DTYPES) / max(sum(before.values()), 1)
    if narrow > 0.5:
        yield f"Most weights ({narrow:.1%}) were already 16-bit, so little is saved."
    for kind in _DTYPES:
        if kind != summary["dtype"] and kind in summary["left"]:
            yield f"--all converts the {kind} weights too."
