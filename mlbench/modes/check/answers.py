"""The known answers. Those that need a clock fail only on a machine that was seen to be quiet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlbench.modes.check.sweeps import Sweeps
from mlbench.report import text
from mlbench.results.rows import MeasuredResult, Result, only_measured

Verdict = Literal["passed", "failed", "undecided"]

# Other processes can take the memory or the time that a small step needs.
_CAUSED_BY_OTHERS = ("oom", "timeout")
_ONCE = ("device.threads=1", "measure.sets=1", "measure.steps=1", "measure.seconds=0.01")
_HELD_MIB, _BRIEF_MIB = 16, 64
_PEAK_SLACK_MIB = 1  # for an allocator's rounding
_ROWS, _INNER, _COLUMNS = 96, 160, 224  # unequal, so that a formula cannot mix them up
# More than any address space, and the size from which CUDA's allocator refuses without trying.
_IMPOSSIBLE_BYTES = 2**60
# The dtypes of the weights and of a product. Not read from conf/, which is under test too.
_DTYPES = {
    "fp32": ("float32", "float32"),
    "tf32": ("float32", "float32"),
    "bf16": ("float32", "bfloat16"),
    "fp16": ("float32", "float16"),
    "bf16_weights": ("bfloat16", "bfloat16"),
    "fp16_weights": ("float16", "float16"),
}
_RATIO, _PHASES = "ratio", "phases"
_LOW, _HIGH = 1.7, 2.3  # a product of twice the rows is not exactly twice the time
_SHARES = {"quarter": 0.25, "rest": 0.75}
# A share within the first passes. One stall moves a mean, so only the second is a failure.
_SHARE_NEAR, _SHARE_FAR = 0.05, 0.10
_LARGEST_SIZE = 4096  # keeps a step under a second on a small card
_DISTURBANCES = {
    "gpu_shared": "another process used the GPU",
    "loose": "the two points did not fit in memory together",
    "unsteady": "the step slowed as it ran",
}


@dataclass(frozen=True)
class Answer:
    name: str
    verdict: Verdict
    detail: str

    @property
    def line(self) -> str:
        return f"{self.verdict:<9}  {self.name:<13}  {self.detail}"


def unmeasured(name: str, results: Sequence[Result]) -> Answer | None:
    """The answer if one of these points has no metrics."""
    missing = [result for result in results if not result.is_measured]
    if not missing:
        return None
    faults = [result for result in missing if result.outcome not in _CAUSED_BY_OTHERS]
    shown = (faults or missing)[0]
    detail = f"its point ended as {shown.outcome}: {shown.values['reason']}"
    return Answer(name, "failed" if faults else "undecided", detail)


def peak(sweeps: Sweeps) -> Answer:
    name, truth = "peak memory", _HELD_MIB + _BRIEF_MIB
    sizes = [f"+sweep.held_mib={_HELD_MIB}", f"+sweep.brief_mib={_BRIEF_MIB}"]
    results = sweeps.run("TwoTensors", *_ONCE, *sizes)
    if answer := unmeasured(name, results):
        return answer
    (result,) = only_measured(results)
    found = result.values["peak_mib"]
    detail = f"{found:.1f} MiB; the truth is {truth}"
    if abs(found - truth) <= _PEAK_SLACK_MIB:
        return Answer(name, "passed", detail)
    if _HELD_MIB <= found < truth and "sampled" in (result.record.memory.method or ""):
        return Answer(name, "undecided", f"{detail}. Samples can miss a peak: use torch 2.13")
    return Answer(name, "failed", detail)


def flops(sweeps: Sweeps) -> Answer:
    name, truth = "FLOPs", 2 * _ROWS * _INNER * _COLUMNS
    sizes = [f"+sweep.rows={_ROWS}", f"+sweep.inner={_INNER}", f"+sweep.columns={_COLUMNS}"]
    results = sweeps.run("OblongProduct", *_ONCE, *sizes)
    if answer := unmeasured(name, results):
        return answer
    row = results[0].values
    found = f"none ({row['flops_reason']})" if row["flops"] is None else f"{row['flops']:,.0f}"
    verdict: Verdict = "passed" if row["flops"] == truth else "failed"
    return Answer(name, verdict, f"{found}; the truth is {truth:,}")


def out_of_memory(sweeps: Sweeps) -> Answer:
    name = "out of memory"
    impossible, small = sweeps.run("Allocation", *_ONCE, f"+sweep.size={_IMPOSSIBLE_BYTES},1024")
    if impossible.outcome != "oom":
        answer = unmeasured(name, [impossible])
        return answer or Answer(name, "failed", "an impossible allocation is an ok row")
    if answer := unmeasured(name, [small]):
        return Answer(name, answer.verdict, f"after an oom row, {answer.detail}")
    return Answer(name, "passed", "an impossible allocation is an oom row, and the next point ran")


def precisions(sweeps: Sweeps) -> Answer:
    name = "precisions"
    results = sweeps.run("TypedProduct", *_ONCE, f"precision={','.join(_DTYPES)}")
    measured = only_measured(results)
    if faults := [fault for result in measured if (fault := _wrong_type(result))]:
        return Answer(name, "failed", "; ".join(faults))
    lacking = [result for result in results if _is_lacking(result)]
    present = [result for result in results if result not in lacking]
    if answer := unmeasured(name, present):
        return answer
    emulated = [r for r in present if any(w.kind == "slow_half" for w in r.record.warnings)]
    detail = f"{_names(present)} ran in their types"
    if emulated:
        detail += f"; this device emulates {_names(emulated)}"
    if lacking:
        detail += f"; this device lacks {_names(lacking)}"
    return Answer(name, "passed", detail)


def _wrong_type(result: MeasuredResult) -> str | None:
    precision, row = result.labels["precision"], result.values
    weights, product = _DTYPES[precision]
    if (row["weights_dtype"], row["product_dtype"]) != (weights, product):
        return (
            f"{precision} had {row['weights_dtype']} weights and a {row['product_dtype']} "
            f"product, not {weights} and {product}"
        )
    if precision == "fp32" and not row["keeps_fp32_bits"]:
        return "fp32 lost bits in a product, as TF32 does"
    if precision == "tf32" and not (result.record.environment.tf32 or {}).get("matmul"):
        return "tf32 ran with TF32 switched off"
    return None


def _is_lacking(result: Result) -> bool:
    precision = result.labels["precision"]
    if result.outcome == "skipped":
        return precision != "fp32"  # which every device has
    # The switch only allows TF32, and a card without it computes in fp32.
    return precision == "tf32" and result.is_measured and result.values["keeps_fp32_bits"]


def _names(results: list[Result]) -> str:
    return ", ".join(result.labels["precision"] for result in results)


def ratio_and_phases(sweeps: Sweeps) -> list[Answer]:
    size = min(sweeps.kind.matrix_size, _LARGEST_SIZE)
    results = sweeps.run(
        "QueuedProducts",
        "device.threads=1",  # with more, a larger product uses them better
        f"+sweep.size={size}",
        f"+sweep.rows={size},{2 * size}",
        defaults=["measure.seconds=8", "measure.sets=4"],
    )
    return [
        unmeasured(_RATIO, results) or _ratio(results),
        unmeasured(_PHASES, results) or _phases(results),
    ]


def _ratio(results: Sequence[Result]) -> Answer:
    row = results[1].values
    low, high = row.get("ratio_low"), row.get("ratio_high")
    if low is None or high is None:
        return Answer(_RATIO, "undecided", f"twice the work has no interval: {row['ratio_reason']}")
    ratio, interval = text.ratio(row["ratio"], low, high)
    detail = f"{ratio} ({interval}) for twice the queued work; the truth is 2"
    if low >= _LOW and high <= _HIGH:
        return Answer(_RATIO, "passed", detail)
    return _missed(_RATIO, detail, results, clearly=high < _LOW or low > _HIGH)


def _phases(results: Sequence[Result]) -> Answer:
    if any(result.values.get(f"{name}_ms") is None for result in results for name in _SHARES):
        return Answer(_PHASES, "failed", "a phase of the step has no time")
    worst = max(results, key=_share_error)
    found = " and ".join(f"{_share(worst, name):.0%}" for name in _SHARES)
    detail = f"{found} of the step; the truth is 25% and 75%"
    if _share_error(worst) <= _SHARE_NEAR:
        return Answer(_PHASES, "passed", detail)
    clearly = all(_share_error(result) > _SHARE_FAR for result in results)
    return _missed(_PHASES, detail, results, clearly)


def _share(result: Result, phase: str) -> float:
    return result.values[f"{phase}_ms"] / result.values["step_ms"]


def _share_error(result: Result) -> float:
    return max(abs(_share(result, name) - truth) for name, truth in _SHARES.items())


def _missed(name: str, detail: str, results: Sequence[Result], clearly: bool) -> Answer:
    if cause := _disturbance(results):
        return Answer(name, "undecided", f"{detail}, but {cause}")
    if not clearly:
        return Answer(name, "undecided", f"{detail}, but the timings are too noisy to tell")
    return Answer(name, "failed", detail)


def _disturbance(results: Sequence[Result]) -> str | None:
    """Why these timings cannot be held against mlbench."""
    if any(result.values["under_load"] for result in results):
        return "the machine was busy"
    for warning in (warning for result in results for warning in result.record.warnings):
        if warning.kind in _DISTURBANCES:
            return _DISTURBANCES[warning.kind]
    # Another virtual machine's load shows only as a wide interval.
    row = results[1].values
    if row.get("ratio_low") is None or row["ratio_high"] / row["ratio_low"] > _HIGH / _LOW:
        return "the timings are too noisy to tell"
    return None


def known_answers(sweeps: Sweeps) -> list[Answer]:
    return [
        peak(sweeps),
        *ratio_and_phases(sweeps),
        flops(sweeps),
        out_of_memory(sweeps),
        precisions(sweeps),
    ]
