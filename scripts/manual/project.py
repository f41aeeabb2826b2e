"""A small project that has every file and folder which the manual's commands name."""

import shutil
import subprocess
import sys
from pathlib import Path

from manual.small import BRIEFLY

ROOT = Path(__file__).resolve().parents[2]
_CHECKPOINT, _DATASET = "tests/fixtures/smolvla_tiny", "tests/fixtures/lerobot/coded_v30"
_COPIES = {
    "README.md": "README.md",
    "examples": "examples",
    "train.py": "examples/scripts/plain.py",
    "step_class.py": "examples/step_class.py",
    "graphs.json": "tests/fixtures/coconut_tiny/graphs.json",
    "pretrained_model": _CHECKPOINT,
    "recordings": _DATASET,
}
_CLASS = "import step_class\n\n\nclass {}(step_class.Train):\n    pass\n"
_WRITTEN = {
    "bench.py": _CLASS.format("Step"),
    "old.py": _CLASS.format("Train"),
    "new.py": _CLASS.format("Train"),
    ".gitignore": "outputs\nDIR*\n/old\n/new\n__pycache__\n",
}
_SWEEP = ["workload._target_=bench.Step", "+sweep.batch_size=8,16"]
_FRAMES = ["workload=vla_infer", "model=smolvla_tiny", "sweep.num_steps=10,4", "-m"]
_SAVED = {
    "DIR": [*_SWEEP, *BRIEFLY],
    "outputs/frames": [*_FRAMES, *BRIEFLY],
}


def make(folder: Path) -> None:
    for name, source in _COPIES.items():
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copyfile
        copy(ROOT / source, folder / name)
    _use_the_datasets_cameras(folder / "pretrained_model")
    for name, text in _WRITTEN.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for environment in ("old", "new"):
        (folder / environment).symlink_to(sys.prefix)
    git = ["git", "-c", "user.name=manual", "-c", "user.email=manual@example.com"]
    _run(folder, *git, "init", "--initial-branch=main")
    _run(folder, *git, "add", ".")
    for message in ("The base", "A pull request"):
        _run(folder, *git, "commit", "--allow-empty", "--message", message)
    _run(folder, *git, "tag", "v1.2", "HEAD~1")
    for name, arguments in _SAVED.items():
        _run(folder, sys.executable, "-m", "mlbench", *arguments, f"hydra.sweep.dir={name}")
    shutil.copytree(folder / "DIR", folder / "DIR1")
    shutil.copytree(folder / "outputs/frames", folder / "DIR2")


def _use_the_datasets_cameras(checkpoint: Path) -> None:
    for file in checkpoint.glob("*.json"):
        file.write_text(file.read_text().replace("camera1", "front").replace("camera2", "wrist"))


def _run(folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
