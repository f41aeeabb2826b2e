"""Run the commands of examples/github/speed.yml on two planted pull requests.

One makes an imported file 10% slower and must fail the gate. The other edits a comment and must
pass. A step sleeps, so the true ratio is known on any machine.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

WORKFLOW = Path(__file__).parent.parent / "examples/github/speed.yml"
TRAIN = """\
import torch
from model import Net

net = Net(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for _ in range(100_000):
    optimizer.zero_grad()
    net(torch.ones(8, 4)).square().mean().backward()
    optimizer.step()
"""
MODEL = """\
import time
import torch

class Net(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.050)  # the work
        return super().forward(inputs)
"""
# Each pull request's model.py, and the exit code that the gate must give.
CASES = {
    "a 10% slowdown": (MODEL.replace("0.050", "0.055"), 1),
    "a comment": (MODEL.replace("the work", "all of the work"), 0),
}


def merge_pull_request(repository: Path, model: str) -> None:
    def git(*words: str) -> None:
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        subprocess.run(["git", *identity, *words], cwd=repository, check=True, capture_output=True)

    (repository / "train.py").write_text(TRAIN)
    (repository / "model.py").write_text(MODEL)
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "The base")
    git("checkout", "-b", "change")
    (repository / "model.py").write_text(model)
    git("commit", "-am", "The change")
    git("checkout", "--detach", "main")
    git("merge", "--no-ff", "-m", "The merge", "change")


def run_job(folder: Path, model: str) -> tuple[int, str]:
    """The gate's exit code, and the job's summary."""
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["speed"]["steps"]
    [command] = [step["run"] for step in steps if step.get("name") == "Gate"]
    checkout, repository, summary = folder / "checkout", folder / "origin", folder / "summary.md"
    repository.mkdir()
    merge_pull_request(repository, model)
    subprocess.run(["git", "clone", "-q", "--depth=2", repository.as_uri(), checkout], check=True)
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(folder),
        "GITHUB_STEP_SUMMARY": str(summary),
    }
    done = subprocess.run(["bash", "-ec", command], cwd=checkout, env=variables)
    return done.returncode, summary.read_text()


def main() -> int:
    all_held = True
    for name, (model, expected) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            code, summary = run_job(Path(folder), model)
        held = code == expected and summary.startswith("**Failed" if expected else "**Passed")
        print(summary)
        print(f"{'ok' if held else 'WRONG'}: {name} gave {code}, and should give {expected}")
        all_held &= held
    return 0 if all_held else 1


if __name__ == "__main__":
    sys.exit(main())
