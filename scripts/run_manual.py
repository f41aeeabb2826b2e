"""Run the commands and Python examples of the README and docs/, at a tiny size.

    python scripts/run_manual.py [PAGE ...]

Each page runs in its own copy of a small project. It needs the `dev` extra, git, and the Hugging
Face hub for two small models. It exits with 1 if an example fails. What each page printed is saved
in outputs/manual/.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from manual import project
from markdown_it import MarkdownIt

ROOT = project.ROOT
PARTS = Path(__file__).resolve().parent / "manual"
LOGS = ROOT / "outputs/manual"
NOT_RUN = {
    r"^(scripts/(run|test)|\.ci/run|source |pip install)": "it installs or tests the checkout",
    r"^scripts/device_suite": "it is for a GPU or a Mac",
    r"run_manual\.py": "it is this script",
    r"^return |\.\.\.": "it is a fragment",
}
# The manual's dataset, and a frame that the tiny one has.
STAND_INS = {"~/recordings/stack_blocks": "recordings", "frame=160": "frame=16"}
# In a short run a gate, a search or a speed target may say no. That is an answer, not a fault.
SAYS_NO = re.compile(r"^(failed|undecided): |\bUnfinished:\s|\bMISSED\b|is\sunclear:", re.MULTILINE)


def examples(page: Path) -> Iterator[tuple[str, str]]:
    """Each Python block, and each command of a shell block, with its language."""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and token.info == "python":
            yield "python", token.content
        elif token.type == "fence" and token.info == "sh":
            moved = ""
            for line in token.content.replace("\\\n", " ").splitlines():
                if line.startswith("cd "):
                    moved = f"{line} && "
                elif line.strip() and not line.startswith("#"):
                    yield "sh", moved + line


def run(language: str, text: str, folder: Path) -> subprocess.CompletedProcess[str]:
    if language == "python":
        for written, stand_in in STAND_INS.items():
            text = text.replace(written, stand_in)
        command = [sys.executable, "-c", (PARTS / "prelude.py").read_text() + text]
    else:
        small = shlex.join([sys.executable, str(PARTS / "small.py")])
        stand_ins = f'python() {{ {small} "$@"; }}; mlbench() {{ python -m mlbench "$@"; }}'
        command = ["bash", "-e", "-c", f"{stand_ins}\n{text}"]
    variables = {"REAL_PYTHON": sys.executable, "GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def outcome_of(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode == 0:
        return "passed"
    is_answer = SAYS_NO.search(done.stdout) and "Traceback" not in done.stdout
    return "said no" if is_answer else "FAILED"


def run_page(page: Path, folder: Path) -> Iterator[str]:
    """Run a page's examples in `folder`, and yield what became of each."""
    with (LOGS / f"{page.stem}.txt").open("w") as log:
        for language, text in examples(page):
            title = f"{page.name}: {' '.join(text.split())[:100]}"
            reasons = [why for pattern, why in NOT_RUN.items() if re.search(pattern, text)]
            if reasons:
                print(f"not run  {title} ({reasons[0]})", flush=True)
                yield "not run"
                continue
            done = run(language, text, folder)
            print(text, done.stdout, sep="\n", file=log, flush=True)
            outcome = outcome_of(done)
            print(f"{outcome:8} {title}", flush=True)
            yield outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE")
    pages = parser.parse_args().pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    LOGS.mkdir(parents=True, exist_ok=True)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        # A saved sweep names the folder that it ran in, so every page runs at that same path.
        folder, untouched = Path(temporary) / "project", Path(temporary) / "untouched"
        folder.mkdir()
        project.make(folder)
        folder.rename(untouched)
        for page in pages:
            shutil.copytree(untouched, folder, symlinks=True)
            outcomes.update(run_page(page, folder))
            shutil.rmtree(folder)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
