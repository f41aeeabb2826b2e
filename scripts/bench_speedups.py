"""How well `tune` and `estimate` do on unedited scripts, against edits that are made by hand.

    python scripts/bench_speedups.py [SCRIPT ...] [--device cpu] [--seconds 300] [--output DIR]

A second run goes on from the scripts in DIR. The exit code is 1 if a target is missed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from speedups.by_hand import TRIED, edited, replaced

import mlbench
from mlbench.results.rows import only_measured, read_folder

SCRIPTS = Path(__file__).resolve().parent / "speedups"
Trial = dict[str, Any]


def run(folder: Path, name: str, *words: str, script: str = "train.py") -> float:
    """Its seconds. What it prints is kept beside its folder."""
    command = [sys.executable, "-m", "mlbench", *words, f"hydra.sweep.dir={name}", "--", script]
    began = time.monotonic()
    with (folder / f"{name}.txt").open("w") as log:
        subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False)
    return time.monotonic() - began


def trial(name: str, folder: Path, options: argparse.Namespace) -> Trial:
    script, device = folder / "train.py", f"device={options.device}"
    shutil.copy(SCRIPTS / f"{name}.py", script)
    seconds = run(folder, "tune", "tune", device, f"tune.seconds={options.seconds}")
    [best] = [r for r in only_measured(read_folder(folder / "tune")[0]) if r.values["best"]]
    versions = {
        "train": script.read_text(),
        "printed": edited(script, best.record.edits),
        "mended": replaced(script.read_text(), TRIED[name][:1]),
        "all": replaced(script.read_text(), TRIED[name]),
    }
    files: dict[str, str] = {}  # one for each text
    for version, text in versions.items():
        (folder / f"{files.setdefault(text, version)}.py").write_text(text)
    swept = f"+sweep.file={','.join(files.values())}"
    run(
        folder,
        "by_hand",
        swept,
        device,
        f"measure.seconds={options.seconds / 25}",
        "-m",
        script="{file}.py",
    )
    rows = mlbench.load(folder / "by_hand").set_index("file")
    gains = {version: 1 - rows.ratio[files[text]] for version, text in versions.items()}
    run(folder, "estimate", "estimate", device)
    return {
        "seconds": seconds,
        "found": 1 - best.values["ratio"],
        "printed": gains["printed"],
        "by_hand": max(gains["mended"], gains["all"]),
        "measured_mib": rows.peak_mib["train"],
        "predicted_mib": float(mlbench.load(folder / "estimate").predicted_peak_mib[0]),
    }


def misses(name: str, found: Trial, options: argparse.Namespace) -> list[str]:
    is_enough = found["printed"] >= 0.9 * found["by_hand"] if TRIED[name] else not found["found"]
    targets = {
        "the edits' gain": abs(found["found"] - found["printed"]) <= 0.05,
        "the best gain": is_enough,
        "the time": found["seconds"] <= options.seconds,
        "the estimate": abs(found["predicted_mib"] / found["measured_mib"] - 1) <= 0.03,
    }
    return [target for target, is_met in targets.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scripts", nargs="*", help=f"of {', '.join(TRIED)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=300, help="for each search")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench_speedups"))
    options = parser.parse_args()
    if unknown := set(options.scripts) - set(TRIED):
        parser.error(f"there is no script called {min(unknown)}")
    print("A gain is the share of the step's time that is saved.")
    all_missed = []
    for name in options.scripts or TRIED:
        folder = options.output.absolute() / name
        if not (saved := folder / "trial.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # it was cut short
            folder.mkdir(parents=True)
            saved.write_text(json.dumps(trial(name, folder, options)))
        found = json.loads(saved.read_text())
        all_missed += (missed := misses(name, found, options))
        print(
            f"{name:15} tune {found['found']:.1%} in {found['seconds']:.0f} s, its edits "
            f"{found['printed']:.1%}, the best by hand {found['by_hand']:.1%}. Estimate "
            f"{found['predicted_mib']:.1f} of {found['measured_mib']:.1f} MiB. "
            + (f"MISSED: {', '.join(missed)}" if missed else "ok"),
            flush=True,
        )
    return 1 if all_missed else 0


if __name__ == "__main__":
    sys.exit(main())
