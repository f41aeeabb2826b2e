"""Checks predicted memory: against published GPU figures, against this CPU, and its own cost.

    python scripts/check_estimate.py [published] [cpu] [large] [--only TEXT] [--python PATH]

With no part named it runs all three. It exits with 1 if a figure misses its bar. `--python` runs
the workers in another environment, such as one with the transformers of a published figure.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mlbench.core import protocol
from mlbench.core.config import Config
from mlbench.launch.launcher import Launcher
from mlbench.launch.server import Worker
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request

TIMEOUT_S = 900
GPU_BAR, CPU_BAR = 0.05, 0.03
MOST_SECONDS, MOST_BYTES = 60, 2 * 2**30

_STEP = "workload=custom device=cuda workload._target_=published_steps."
_WRITTEN_OUT = 21.898 * 2**30  # https://erees.dev/transformer-memory/
# In MB, from huggingface/transformers#31172 (GPT-2) and #31031 (Pythia).
_PULL_REQUESTS = {
    ("gpt2-large", "sdpa", 1, 128): 3494.62,
    ("gpt2-large", "sdpa", 1, 256): 3552.6,
    ("gpt2-large", "sdpa", 1, 512): 3665.59,
    ("gpt2-large", "sdpa", 1, 1024): 4881.09,
    ("gpt2-large", "sdpa", 2, 256): 3657.68,
    ("gpt2-large", "sdpa", 4, 1024): 14568.2,
    ("gpt2-large", "eager", 1, 128): 3482.32,
    ("gpt2-large", "eager", 1, 512): 4230.1,
    ("gpt2-large", "eager", 1, 1024): 8682.26,
    ("gpt2-large", "eager", 2, 256): 3901.5,
    ("pythia-410m", "sdpa", 1, 128): 1789.95,
    ("pythia-410m", "sdpa", 1, 512): 1953.76,
    ("pythia-410m", "sdpa", 1, 1024): 2408.35,
    ("pythia-410m", "sdpa", 1, 2048): 3882.01,
    ("pythia-410m", "eager", 1, 512): 2278.38,
    ("pythia-410m", "eager", 1, 1024): 4772.36,
    ("pythia-410m", "eager", 1, 2048): 13484.1,
}
_HELD_WITH_ANY_RELEASE = [_WRITTEN_OUT, *(1e6 * mb for mb in (3494.62, 4881.09, 14568.2, 8682.26))]

_PRECISIONS = "precision=fp32,bf16,fp16,bf16_weights"
_LM = "workload=lm_train model.hidden_size=256 model.num_hidden_layers=4"
_VLA = "workload=vla_train model=tinyvla_tiny sweep.batch_size=4"
CPU_GRIDS = [
    f"workload=bptt model.n_embd=256 sweep.batch_size=4 sweep.window=null,1 {_PRECISIONS}",
    f"{_LM} sweep.batch_size=4 sweep.seq_len=128 {_PRECISIONS} sweep.checkpointing=false,true",
    f"{_LM} sweep.batch_size=4 sweep.seq_len=128 sweep.accumulate=2,3 sweep.attention=sdpa,eager",
    "workload=lm_train model=minimind_tiny sweep.batch_size=2 sweep.seq_len=32 " + _PRECISIONS,
    "workload=optimizers model=decoder_small sweep.batch_size=4 sweep.seq_len=64"
    " precision=fp32,bf16 optimizer=adamw,sgd,nadamw,adafactor,lion,muon,sophia_g",
    "workload=optimizers model=decoder_small sweep.batch_size=1 sweep.seq_len=8"
    " optimizer=adamw,sgd,nadamw,adafactor,lion,muon,sophia_g",
    "workload=lm_train model=hf +model.model_type=mixtral +model.hidden_size=256"
    " +model.intermediate_size=512 +model.num_hidden_layers=2 +model.vocab_size=1000"
    " sweep.seq_len=128 precision=fp32,bf16",
    f"{_VLA} {_PRECISIONS} sweep.freeze_vision=true,false",
    f"{_VLA} sweep.accumulate=2",
    "workload=vla_infer model=smolvla_tiny precision=fp32,bf16,bf16_weights,fp16_weights,stored",
    "workload=bptt sweep.batch_size=4 precision=fp32,bf16",
    "workload=lm_train sweep.batch_size=2 sweep.seq_len=32,512 precision=fp32,bf16",
    "workload=vla_train sweep.batch_size=2 precision=fp32,bf16",
    "workload=vla_infer precision=fp32,stored",
]
LLAMA_7B = (
    "workload=lm_train device=cuda precision=bf16 sweep.batch_size=4 sweep.seq_len=2048 model=hf "
    "+model.model_type=llama +model.hidden_size=4096 +model.num_hidden_layers=32 "
    "+model.num_attention_heads=32 +model.intermediate_size=11008 +model.vocab_size=32000"
)


class Checks:
    def __init__(self, server: Launcher, cache: str, only: str, python: str | None) -> None:
        self._server, self._cache, self._only, self._python = server, cache, only, python

    def _start(self, config: Config) -> Worker:
        launch = replace(self._server.environment_of(config), timeout=TIMEOUT_S)
        return self._server.start_alone(launch)

    def published(self) -> Iterator[bool]:
        cases = [("GPT-2 small, written out", "WrittenOut", _WRITTEN_OUT)]
        for (name, attention, batch, length), megabytes in _PULL_REQUESTS.items():
            step = (
                f"SumOfLogits +sweep.name={name} +sweep.attention={attention} "
                f"+sweep.batch_size={batch} +sweep.seq_len={length}"
            )
            cases.append((f"{name} {attention} {batch} x {length}", step, 1e6 * megabytes))
        for title, step, size in cases:
            if self._only in title:
                [(_, config)] = self._points(_STEP + step)
                passed = _compare(title, self._predict(config), size, GPU_BAR)
                if self._has_old_models(config) or size in _HELD_WITH_ANY_RELEASE:
                    yield passed
                else:
                    print("     not counted: that was measured on transformers 4's model code")

    def cpu(self) -> Iterator[bool]:
        for grid in CPU_GRIDS:
            for title, config in self._points(f"{grid} device=cpu"):
                if self._only in title:
                    yield _compare(title, self._predict(config), self._measure(config), CPU_BAR)

    def large(self) -> Iterator[bool]:
        [(_, config)] = self._points(LLAMA_7B)
        start = time.monotonic()
        with self._start(config) as worker:
            prediction = worker.ask(protocol.Predict(config, None, self._cache))
            seconds, held = time.monotonic() - start, _most_resident(worker.pid)
        print(
            f"{prediction.parameters.params:,} parameters, {prediction.peak_bytes / 2**30:.1f} GiB "
            f"predicted in {seconds:.0f} s and {held / 2**30:.2f} GiB"
        )
        yield seconds < MOST_SECONDS and held < MOST_BYTES

    def _points(self, words: str) -> Iterator[tuple[str, Config]]:
        other = [f"env.python={self._python}"] if self._python else []
        grid = Grid(Request([*words.split(), *other], output=Path(self._cache)))
        for cell in grid.cells:
            yield " ".join(f"{o.key}={o.text}" for o in cell), grid.compose(cell)[0]

    def _has_old_models(self, config: Config) -> bool:
        with self._start(config) as worker:
            version = worker.ask(protocol.DescribeMachine()).versions["transformers"]
        return str(version).startswith("4.")

    def _predict(self, config: Config) -> int:
        with self._start(config) as worker:
            return worker.ask(protocol.Predict(config, None, self._cache)).peak_bytes

    def _measure(self, config: Config) -> int:
        with self._start(config) as worker:
            worker.ask(protocol.Configure(config, None, self._cache))
            return worker.ask(protocol.RunProbe(0)).peak_bytes


def _compare(title: str, predicted: float, real: float, bar: float) -> bool:
    error = predicted / real - 1
    verdict = "ok  " if abs(error) <= bar else "MISS"
    print(f"{verdict} {error:+7.2%} of {real / 2**20:10.2f} MiB  {title}", flush=True)
    return abs(error) <= bar


def _most_resident(pid: int) -> int:
    """Linux keeps the high-water mark."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> int:
    parts = ["published", "cpu", "large"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--only", default="", help="the cases whose title has this text")
    parser.add_argument("--python", help="the workers' interpreter")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    os.chdir(Path(__file__).parents[1] / "tests/support")  # where workers find published_steps
    with tempfile.TemporaryDirectory() as cache, Launcher() as server:
        server.preload(["mlbench.workloads.causal_lm"] * (options.python is None))
        checks = Checks(server, cache, options.only, options.python)
        passed = [ok for part in options.parts or parts for ok in getattr(checks, part)()]
    print(f"{sum(passed)} of {len(passed)} passed")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
