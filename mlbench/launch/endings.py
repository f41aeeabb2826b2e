"""What to tell the user when a command ends before it has been measured.

It is read from what the command printed, since the cause may be in any process and any language.
"""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from mlbench.core.changes import as_words, asked_changes
from mlbench.core.config import Config, has_process_group, select
from mlbench.core.errors import DEVICE_IS_FULL, HOST_IS_FULL, THE_LOG
from mlbench.core.protocol import Failure
from mlbench.launch.ranks import is_echo

TAIL_BYTES = 2**18
# Torch adds it once for each call that starts the process group.
_RANK_PREFIX = re.compile(r"^(?:\[rank(\d+)\]: ?)+", re.MULTILINE)
_TRACEBACK = re.compile(
    r"(?:\[rank(\d+)\]: )*Traceback \(most recent call last\):\n"
    r"((?:(?:\[rank\d+\]: )* .*\n)+)(.*)"
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_LIBRARY = re.compile(r"-packages/|/lib/python3|^<|/mlbench/(agent|worker|core)/|/bin/[^/.]+$")
_ARGUMENTS = re.compile(r"^usage: (?:.*\n)*?\S+: error: (.*)", re.MULTILINE)
_INPUT = re.compile(r"EOF when reading a line|BdbQuit|getpass\.py")
_NEEDS_RANKS = re.compile(r"\b((LOCAL_)?RANK|WORLD_SIZE|MASTER_ADDR)\b")
_NETWORK = re.compile(
    r"network is unreachable|connection refused|name resolution|name or service not known"
    r"|could ?n.t (connect|resolve|reach)|could not (connect|resolve)|failed to connect"
    r"|ConnectionError|OfflineMode|offline mode|LocalEntryNotFound|nodename nor servname",
    re.IGNORECASE,
)
_REFUSED = {
    "confine": (
        re.compile(r"permission denied|operation not permitted|os error 13", re.IGNORECASE),
        "The guard `confine` refuses the writes of native libraries and of other programs. Turn "
        "that write off, or point it at $TMPDIR.",
    ),
    "overlay": (
        re.compile(
            r"Read-only file system|Value too large for defined|or resource busy|symbolic links"
        ),
        "The guard's overlay may not cover that path. Try workload.guard=confine.",
    ),
}
_NEEDS_NETWORK = (
    "It seems to need the network, which is off so that no run uploads anything. Run it once by "
    "itself to fill its caches, or add workload.network=true."
)
_SEE_LOG = f"What it printed is in {THE_LOG}."
_WHAT_A_STEP_IS = (
    "A step is found from the optimizer updates, backward passes, DataLoader batches or module "
    "calls of a process's main thread. To name a line of its loop, add workload.step=train.py:42."
)


@dataclass
class Ending:
    name: str
    printed: str
    guard: str
    config: Config
    has_torch: bool  # an agent saw it imported

    def failure(self, code: int | None) -> Failure | None:
        """None if the script simply came to its end. `code` is None if the command goes on."""
        raised = self._raised()
        # A shell may go on after an error, and a script may print one that it has handled.
        if not code and not (raised and self.printed.rstrip().endswith(raised[2].rstrip())):
            return None
        if raised:
            return self._of_exception(*raised)
        if arguments := _ARGUMENTS.search(self.printed):
            return _error(f"{self.name} stopped at its arguments: {arguments[1]}. Correct them.")
        how = f"exited with code {code}"
        if code and code - 128 in set(signal.Signals):
            how = f"was killed by {signal.Signals(code - 128).name}"
        last = self.printed.strip().rpartition("\n")[2][-300:].strip()
        said = f' Its last line was "{last}".' if last else ""
        return _error(f"{self.name} {how}.{said} {self._advice(self.printed[-2000:])}")

    def no_step(self) -> Failure:
        if not self.has_torch and self.guard != "overlay":
            return _error(
                f"{self.name} ended, and mlbench saw no import of torch. It needs Python 3.11 or "
                "later. If the command sets PYTHONPATH, keep what it had: PYTHONPATH=.:$PYTHONPATH."
            )
        if step := select(self.config, "workload.step"):
            return _error(f"{self.name} ended before workload.step={step} came round. {_SEE_LOG}")
        hint = _NEEDS_NETWORK if self._lacked_network(self.printed) else _WHAT_A_STEP_IS
        return _error(f"{self.name} ended without a step. {hint}")

    def timeout(self, seconds: float) -> Failure:
        hint = f"If it is only slow, try measure.timeout={4 * seconds:g}. {_WHAT_A_STEP_IS}"
        if self._lacked_network(self.printed):
            hint = _NEEDS_NETWORK
        return Failure("timeout", f"{self.name} made no step in {seconds:g} s. {hint}")

    def _raised(self) -> tuple[str, str, str] | None:
        """The rank, frames and last line of the traceback that is the cause, and no echo of it."""
        found = _TRACEBACK.findall(self.printed)
        causes = [one for one in found if not is_echo(_error(one[2]))] or found
        own = [one for one in causes if _own_line(one[1])]
        launchers = ("ProcessRaisedException", "ChildFailedError", "CalledProcessError")
        direct = [one for one in own if not any(name in one[2] for name in launchers)]
        return (direct or own or causes or [None])[-1]

    def _of_exception(self, rank: str, frames: str, last: str) -> Failure:
        frames, last = _RANK_PREFIX.sub("", frames), _RANK_PREFIX.sub("", last)
        whole = f"Traceback (most recent call last):\n{frames}{last}\n"
        on_host = last.startswith("MemoryError") or any(sign in last for sign in HOST_IS_FULL)
        if on_host or any(sign in last for sign in DEVICE_IS_FULL):
            return Failure("oom", last, whole, on_host=on_host)
        if last.startswith(("mlbench.core.errors.Skip", "mlbench.core.errors.Unpredictable")):
            return Failure("skipped", last.partition(": ")[2] or "the script skipped it")
        where = _own_line(frames)
        if _INPUT.search(whole):
            reason = (
                f"{self.name} waits for input{where}, and nobody can answer while it is measured. "
                "Give the answer as an argument, or remove the prompt or breakpoint."
            )
        else:
            advice = self._advice(self.printed[self.printed.find("Traceback") :])
            if _NEEDS_RANKS.search(last) and not has_process_group(self.config):
                advice = "If it is written for torchrun, add device.count=1 or more."
            reason = f"{self.name} raised {last[:400].rstrip('.')}{where}. {advice}"
        failure = Failure("error", reason, whole)
        return failure.of_rank(int(rank)) if rank else failure

    def _advice(self, said: str) -> str:
        if self._lacked_network(said):
            return _NEEDS_NETWORK
        if self.guard in _REFUSED and _REFUSED[self.guard][0].search(said):
            return _REFUSED[self.guard][1]
        if changes := as_words(asked_changes(self.config)):
            return f"It may not work with {' '.join(changes)}. {_SEE_LOG}"
        return f"Check that the command runs by itself. {_SEE_LOG}"

    def _lacked_network(self, said: str) -> bool:
        is_off = self.guard != "none" and not select(self.config, "workload.network")
        return is_off and bool(_NETWORK.search(said))


def too_short(name: str, steps: int) -> Failure:
    return _error(
        f"{name} ended {steps} step{'s' * (steps != 1)} after its start, which is too soon to "
        "measure. Give it more steps or epochs: it is stopped as soon as it has been measured."
    )


def uncounted_ranks(name: str, has_count: bool) -> Failure:
    if has_count:
        return _error(f"{name} starts ranks of its own. Remove device.count.")
    return _error(f"{name} started another process that trains, after the first had been measured.")


def _error(reason: str) -> Failure:
    return Failure("error", reason)


def _own_line(frames: str) -> str:
    for file, line, function in reversed(_FRAME.findall(frames)):
        if not _LIBRARY.search(file):
            return f" ({Path(file).name}, line {line}, in {function})"
    return ""
