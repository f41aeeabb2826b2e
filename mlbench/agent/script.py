"""What a row says of a script: the members that a workload's class would have."""

import os
from itertools import pairwise
from typing import Any

from torch.utils.data import IterableDataset

from mlbench.agent.loop import Loop
from mlbench.agent.steps import LONGEST
from mlbench.core.changes import WORKERS
from mlbench.core.command import BACKWARDS, BATCHES, INPUT_ROWS, STEP_KINDS, UPDATES, Orders
from mlbench.core.config import select
from mlbench.core.errors import Skip
from mlbench.core.protocol import Epoch, FirstSteps
from mlbench.worker import sides

_SKIPPED_SHARE = 0.05
_MOST_OPTIMIZERS = 8  # that are counted apart
_STEPS = {
    "update": "one optimizer update",
    "backward": "one backward pass, since the script makes no update through torch.optim",
    "batch": "one batch of its DataLoader",
    "forward": "one call of its model",
}
_CYCLES = {"update": "optimizers", "forward": "models"}


class Script:
    """Made at the end of the script's start. The script makes its steps itself."""

    def __init__(self, loop: Loop, orders: Orders) -> None:
        self._loop, self._orders = loop, orders
        self._asked = select(orders.config, "workload.step")
        self.task_keys = ["command", *orders.config["sweep"]]  # any may change the data or model
        self._at_start = loop.steps, loop.skipped, loop.samples.samples

    def counts(self) -> dict[str, float]:
        steps, _, samples = self._at_start
        drawn = self._loop.samples.samples - samples
        if self._loop.samples.why_unknown() or not drawn:
            return {}
        return {"samples": drawn / (self._loop.steps - steps)}

    def tally(self) -> dict[str, float]:
        """Running totals of what the steps hold, and of their samples."""
        loop = self._loop
        totals: dict[str, float] = {
            "samples": loop.samples.samples,
            BATCHES: loop.samples.batches,
            BACKWARDS: loop.calls["backward"],
            INPUT_ROWS: loop.input_rows,
        }
        # A script may make a new optimizer, with new weights, for each task or fold.
        for number, updates in enumerate(loop.updates.values()):
            name = f"{UPDATES} {min(number + 1, _MOST_OPTIMIZERS)}"
            totals[name] = totals.get(name, 0) + updates
        return totals

    def epoch(self) -> Epoch | None:
        samples = self._loop.samples
        if samples.training is None or not (batches := samples.epoch_batches()):
            return None
        return Epoch(batches, self._loop.number_of(samples.training.loader))

    def facts(self) -> dict[str, Any]:
        loop = self._loop
        found: dict[str, Any] = {"guard": self._orders.guard, "step_kind": self._asked or loop.kind}
        if reason := loop.samples.why_unknown():
            found |= {"samples_per_s": None, "samples_per_s_reason": reason}
        if not loop.samples.has_loader:
            found |= {"data_ms": None, "data_ms_reason": "its main thread reads no DataLoader"}
        return found

    def notes(self) -> list[str]:
        guard = self._orders.guard
        has_network = guard == "none" or select(self._orders.config, "workload.network")
        return [
            f"a step is {self._step()}",
            f"guard={guard}, network {'on' if has_network else 'off'}",
        ]

    def _step(self) -> str:
        loop, kind = self._loop, str(self._loop.kind)
        if kind not in STEP_KINDS:
            return f"one pass through {self._asked}"
        if kind == "update" and loop.is_fed:
            return "one turn of the loop, from the first batch after an update to the next"
        if len(loop.cycle.members) > 1:
            return f"one whole cycle of its {len(loop.cycle.members)} {_CYCLES[kind]}"
        return _STEPS[kind].partition(",")[0] if self._asked else _STEPS[kind]

    def warnings(self) -> list[str]:
        loop, found = self._loop, []
        steps, skipped = loop.steps - self._at_start[0], loop.skipped - self._at_start[1]
        if skipped > max(1, _SKIPPED_SHARE * steps):
            found.append(
                f"The loss scaler skipped {skipped} updates in {steps} steps. Each counts as a "
                "step, so optimizer_ms is low. If the scale was still settling, try "
                "measure.warmup=100."
            )
        if loop.cycle.has_changed and not loop.is_fed:
            found.append(
                f"One optimizer or model had over {LONGEST} turns while another had none, so the "
                "steps are not all the same work. If the script runs in stages, give it the "
                "arguments that run only one, or name a line of its loop with workload.step."
            )
        if not self._asked and loop.kind != "update" and loop.calls["update"]:
            found.append("It began to train only later. To time that, add workload.step=update.")
        return found

    def first_steps(self) -> FirstSteps:
        loop, editor = self._loop, self._loop.changes.work.editor
        ran_with, batches = loop.changes.checked(loop.loader), loop.first_steps.batches()
        is_stream = loop.loader is not None and isinstance(loop.loader.dataset, IterableDataset)
        if WORKERS in editor.changed and is_stream and any(a == b for a, b in pairwise(batches)):
            raise Skip(
                f"{WORKERS}={ran_with[WORKERS]} cannot take effect: each worker repeats the whole "
                "stream. Have the IterableDataset divide it, by torch.utils.data.get_worker_info()"
            )
        edits = list(editor.edits(self._name_of))
        return FirstSteps(
            loop.first_steps.outputs(), batches, ran_with, sorted(editor.changed), edits
        )

    def _name_of(self, file: str) -> str:
        names = sides.current.names_of([file]) if sides.current else []
        return names[0] if names else os.path.relpath(file, self._orders.cwd)
