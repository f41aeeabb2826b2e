"""The workload whose step lets a script run to the end of its next update."""

import os
import sys
import time
from typing import Any

import torch
from torch import Tensor

from mlbench.core.command import fill, names_in
from mlbench.core.errors import UserError
from mlbench.core.protocol import GROUP_VARIABLE
from mlbench.workloads.script import cycle, endings, guard
from mlbench.workloads.script.launch import program_of
from mlbench.workloads.script.loop import MOST_BACKWARDS, Loop
from mlbench.workloads.script.turns import Turns

_MOST_FIRST_SKIPS = 32  # a loss scaler halves its scale at each
_SKIPPED_SHARE = 0.05
_COMPARED_STEPS = 3  # enough to show a change to the update, before rounding has grown


class _Run:
    """One guarded run of a command, which a process can make only once."""

    def __init__(self, command: list[str], sweep: dict[str, Any]) -> None:
        program = program_of(fill(command, sweep))
        self.name = program.name
        self._turns = Turns(program.run)
        self.loop = Loop(self._turns)
        self._step_s: float | None = None  # the shortest but for the first
        guard.install()
        self.loop.watch()

    def start(self) -> None:
        """Run to the first update that is not skipped."""
        self.advance()
        while not self.loop.updates and self.loop.steps < _MOST_FIRST_SKIPS:
            self.advance()
        if not self.loop.updates:
            raise UserError(
                f"The loss scaler of {self.name} skipped its first {self.loop.steps} updates, "
                "since the gradients were not finite. Fix the loss, or train in bf16 or fp32."
            )

    def find_cycle(self) -> None:
        """Run on until every optimizer has updated, and a step holds a whole cycle of them."""
        while self.loop.cycle.unused and self.loop.steps <= cycle.LONGEST:
            self.advance()
        if len(self.loop.cycle) > 1:  # the step after the last one joined may be short
            self.advance()

    def advance(self) -> None:
        began = time.perf_counter()
        try:
            self._turns.resume()
        except BaseException as error:
            if endings.is_for_the_worker(error):
                raise
            if not endings.is_success(error):
                raise endings.explain(self.name, error) from error
        if self._turns.has_ended:
            raise endings.ended_early(self.name, self.loop.steps, self._step_s)
        if self.loop.backwards > MOST_BACKWARDS:
            raise endings.never_updates(self.name, MOST_BACKWARDS)
        if self.loop.steps > 1:
            took_s = time.perf_counter() - began
            self._step_s = min(took_s, self._step_s or took_s)

    def device(self) -> torch.device:
        """Where the updated parameters are. Some on the CPU beside an accelerator's are usual."""
        accelerators = sorted(str(device) for device in self.loop.devices if device.type != "cpu")
        if len(accelerators) > 1:
            raise UserError(
                f"{self.name} trains on {' and '.join(accelerators)}, and only one device can be "
                "measured. Give it the arguments that keep it to one."
            )
        return torch.device(accelerators[0] if accelerators else "cpu")


class Script:
    """The build runs the script through its first update, and each step through one more."""

    def __init__(self, command: list[str], device: torch.device, **sweep: Any) -> None:
        self.task_keys = ["command", *sweep]  # any of them may change the data or the model
        self._run = _Run(command, sweep)
        self._loop = loop = self._run.loop
        self._run.start()
        self._run.find_cycle()
        self._refuse_other_device(torch.device(device))
        loop.samples.start_counting()
        self._steps_before, self._skipped_before = loop.steps, loop.skipped
        # The worker watches the files of imported modules for edits, but passes over __main__.
        sys.modules["__script__"] = sys.modules["__main__"]

    @staticmethod
    def preflight(command: list[str], sweep: dict[str, Any]) -> None:
        if not isinstance(command, list):
            raise UserError("workload.command must be a list of words. Put the command after --.")
        used = names_in(command)
        if unused := [key for key in sweep if key not in used]:
            strays = [f"{{{name}}}" for name in used if name not in sweep]
            hint = f" It has {', '.join(strays)}, which no sweep key fills." if strays else ""
            raise UserError(
                f"The command never uses sweep.{unused[0]}, so it would have no effect. Write "
                f"{{{unused[0]}}} where its value goes.{hint}"
            )
        program_of(fill(command, sweep))

    @staticmethod
    def find_device(command: list[str], **sweep: Any) -> str:
        """The device that the script trains on. The process is of no further use afterwards."""
        run = _Run(command, sweep)
        run.start()
        return str(run.device())

    def step(self) -> None:
        self._run.advance()

    def counts(self) -> dict[str, float]:
        samples = self._loop.samples
        return {} if samples.why_unknown() else {"samples": samples.per_step()}

    def facts(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if reason := self._loop.samples.why_unknown():
            found |= {"samples_per_s": None, "samples_per_s_reason": reason}
        if not self._loop.samples.has_loader:
            found |= {"data_ms": None, "data_ms_reason": "its main thread reads no DataLoader"}
        return found

    def notes(self) -> list[str]:
        if (optimizers := len(self._loop.cycle)) > 1:
            return [f"A step is one whole cycle of the script's {optimizers} optimizers."]
        return []

    def warnings(self) -> list[str]:
        found = []
        steps = self._loop.steps - self._steps_before
        skipped = self._loop.skipped - self._skipped_before
        if skipped > max(1, _SKIPPED_SHARE * steps):
            found.append(
                f"The loss scaler skipped {skipped} updates in {steps} steps. Each counts as a "
                "step, so optimizer_ms is low. If the scale was still settling, try "
                "measure.warmup=100."
            )
        if self._loop.cycle.has_dropped:
            found.append(
                f"One optimizer made over {cycle.LONGEST} updates while another made none, so "
                "the steps are not all the same work. If the script trains in stages, give it "
                "the arguments that run only one."
            )
        return found

    def output(self) -> list[Tensor]:
        """The losses of the first steps, as they were passed to backward()."""
        while self._loop.steps < _COMPARED_STEPS:
            self._run.advance()
        return list(self._loop.first_losses)

    def _refuse_other_device(self, measured: torch.device) -> None:
        used = self._run.device()
        if (used.type, used.index or 0) != (measured.type, measured.index or 0):
            if GROUP_VARIABLE in os.environ and used.type == measured.type:
                raise UserError(
                    f"{self._run.name} trains on {used}, while this rank's card is {measured}. "
                    "Have it choose the card whose index is in the variable LOCAL_RANK."
                )
            override = f"device={used.type}" + (f" device.index={used.index}" if used.index else "")
            raise UserError(
                f"{self._run.name} trains on {used}, while {measured} is measured. "
                f"Set {override}, or give the script the arguments that choose {measured}."
            )
