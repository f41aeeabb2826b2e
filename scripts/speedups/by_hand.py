"""Making a record's edits in the files, as its reader would."""

from collections.abc import Iterable
from pathlib import Path

from mlbench.core.protocol import Edit


def edited(file: Path, edits: Iterable[Edit]) -> str:
    lines = file.read_text().split("\n")
    for edit in sorted(edits, key=lambda one: -one.line):
        span = slice(edit.line - 1, edit.line - 1 + len(edit.old))
        assert Path(edit.file).name == file.name and lines[span] == edit.old, edit
        lines[span] = edit.new
    return "\n".join(lines)


_BF16 = 'torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)'
# What an engineer would try, written without looking at what `tune` finds. For each script, the
# first replacement removes the planted waste. The rest add whatever else is known to help.
TRIED = {
    "slow_loader": [
        ("shuffle=True)", "shuffle=True, num_workers=8, persistent_workers=True)"),
        ("optimizer = ", "model.to(memory_format=torch.channels_last)\noptimizer = "),
        ("        loss = ", f"        with {_BF16}:\n            loss = "),
    ],
    "anomaly": [
        ("set_detect_anomaly(True)", "set_detect_anomaly(False)"),
        ("AdamW(model.parameters())", "AdamW(model.parameters(), fused=True)"),
        ("            loss = ", f"            with {_BF16}:\n                loss = "),
    ],
    "many_tensors": [("lr=1e-4)", "lr=1e-4, fused=True)")],
    "no_waste": [],
    "with_lightning": [
        ("detect_anomaly=True", "detect_anomaly=False"),
        ("AdamW(self.parameters())", "AdamW(self.parameters(), fused=True)"),
        ("devices=1", 'devices=1, precision="bf16-mixed"'),
    ],
    "with_trainer": [
        ('"no",', '"no", dataloader_num_workers=8, dataloader_persistent_workers=True,'),
        ('"llama",', '"llama", bf16=True, use_cpu=not torch.cuda.is_available(),'),
    ],
}


def replaced(text: str, replacements: Iterable[tuple[str, str]]) -> str:
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text
