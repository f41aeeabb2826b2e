"""An estimate's table and its answer: what fits, and the largest size that does."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from mlbench.core.config import has_own_setup, show
from mlbench.core.device_kinds import MIB, kind_named
from mlbench.core.point import varying
from mlbench.report import text
from mlbench.report.table import Column, Rank, Table, by_text, heading, label_columns
from mlbench.report.text import Titles, listed, titles
from mlbench.results.columns import PART_COLUMNS
from mlbench.results.predictions import LIBRARY_BYTES, POOL_SHARE, WORST_SHORTFALL, context_bytes
from mlbench.results.rows import PredictedResult, Result, only_predicted

_QUESTION = "Will it fit? Predicted memory: nothing here was measured."
_STARTUP_MATTERS = 1.01  # of the steady peak
_NOT_SIZES = ("repeat", "seed", "memory_gib", "threads", "index")
_MOST_SERIES = 6  # that get a sentence each
_SINGLE = {"yes": "It fits in", "close": "It is close to", "no": "It does not fit in"}
_OPENINGS = {"yes": "Fits", "close": "Close", "no": "Does not fit"}


def prediction_table(results: Sequence[Result]) -> Table:
    labels = [result.labels for result in results]
    keys = varying(labels)
    return Table(
        question=_QUESTION,
        heading=[*heading(results, keys), *_shared_params(results)],
        labels=label_columns(results),
        columns=[[column] for column in _columns(results)],
        legend=list(_legend(only_predicted(results))),
        failures=by_text(results, _reasons),
        warnings=[],
        answer=prediction_answer(results),
    )


def _columns(results: Sequence[Result]) -> Iterator[Column]:
    predicted = only_predicted(results)
    yield _sizes(results, "predicted_peak_mib", "predicted peak MiB", Rank.MAIN)
    fits = [
        (r.values["fits"] or text.UNKNOWN) if isinstance(r, PredictedResult) else r.outcome
        for r in results
    ]
    yield Column("fits", fits, numeric=False)
    if not predicted:
        return
    if len({result.values["limit_mib"] for result in predicted}) > 1:
        yield _sizes(results, "limit_mib", "limit MiB", Rank.MAIN)
    if any(map(_starts_higher, predicted)):
        yield _sizes(results, "predicted_startup_peak_mib", "startup peak MiB", Rank.MAIN)
    for part, name in PART_COLUMNS.items():
        header = part.removesuffix("_state")
        yield _sizes(results, name, f"{header} MiB", Rank.CHOSEN)
    if not _shared_params(results):
        counts = [text.number(result.values.get("params")) for result in results]
        yield Column("params", counts, rank=Rank.CONTEXT)
    flops = [result.values.get("flops") for result in results]
    cells = [text.number(None if amount is None else amount / 1e9) for amount in flops]
    if not has_own_setup(results[0].record.config):
        yield Column("GFLOP", cells, rank=Rank.CONTEXT)


def _shared_params(results: Sequence[Result]) -> list[str]:
    """A line for the heading, if every predicted point has the same number."""
    counts = {result.values.get("params") for result in only_predicted(results)}
    return [f"params={counts.pop():,}"] if len(counts) == 1 and None not in counts else []


def _sizes(results: Sequence[Result], name: str, header: str, rank: Rank) -> Column:
    sizes = [result.values[name] for result in results]
    cells = ["<0.1" if size and size < 0.1 else text.number(size) for size in sizes]
    return Column(header, cells, rank=rank)


def _starts_higher(result: Result) -> bool:
    values = result.values
    return values["predicted_startup_peak_mib"] > _STARTUP_MATTERS * values["predicted_peak_mib"]


def _legend(predicted: Sequence[PredictedResult]) -> Iterator[str]:
    if not predicted:
        return
    yield "The parts are those held at the moment of the peak, when gradients may not yet exist."
    if any(map(_starts_higher, predicted)):
        yield "startup peak: that of the build and the first steps, which must fit too"
    judged = [result.record for result in predicted if result.values["fits"]]
    for name in dict.fromkeys(record.config["device"]["type"] for record in judged):
        size = context_bytes(kind_named(name))
        fixed = text.size((size or LIBRARY_BYTES) / MIB)
        yield (
            f"fits on {name}: yes leaves room for a prediction that is {WORST_SHORTFALL:.0%} "
            f"low, {POOL_SHARE:.0%} more for the allocator, and {fixed} for "
            f"{'the context' if size else 'libraries'}; no means that the prediction "
            f"{'and the context exceed' if size else 'exceeds'} the limit"
        )
    if len(limits := {_limit_words(r) for r in predicted if r.values["fits"]}) == 1:
        yield f"The limit is {limits.pop()}."


def _limit_words(result: Result) -> str:
    record, size = result.record, text.size(result.values["limit_mib"])
    if record.config["measure"]["memory_gib"] is None:
        if card := record.config["device"].get("card"):
            return f"{size}, which CUDA reports for the {card}"
        return f"{size}, the memory of this machine's {record.environment.gpu}"
    return f"{size}, from measure.memory_gib"


def _reasons(result: Result) -> Iterator[str]:
    values = result.values
    if not isinstance(result, PredictedResult):
        yield f"{result.outcome}: {values['reason']}"
        return
    words = {"fits": "verdict", "params": "params"}
    if not has_own_setup(result.record.config):
        words["flops"] = "FLOPs"
    for name, word in words.items():
        if values.get(name) is None and (reason := values.get(f"{name}_reason")):
            yield f"no {word}: {reason}"


def prediction_answer(results: Sequence[Result]) -> list[str]:
    predicted, names = only_predicted(results), titles(results)
    judged = [result for result in predicted if result.values["fits"]]
    unjudged = [r for r in predicted if not (r.values["fits"] or r.record.prediction.is_growing)]
    sentences = [*_what_fits(judged, names), *_without_limit(unjudged, names)]
    if any(result.values["fits"] == "close" for result in judged):
        sentences.append("Only a measurement can decide a close point.")
    if missing := Counter(r.outcome for r in results if r not in predicted):
        opening = "Not predicted" if predicted else "No point was predicted"
        sentences.append(f"{opening}: {', '.join(f'{n} {why}' for why, n in missing.items())}.")
    return sentences


def _what_fits(judged: Sequence[Result], names: Titles) -> Iterator[str]:
    if not judged:
        return
    if len(names) == 1:
        [only] = judged
        yield f"{_SINGLE[only.values['fits']]} {_limit(judged)}, with {_peak(only)}."
    elif (key := _size_key(judged)) and len(series := _series(judged, key)) <= _MOST_SERIES:
        for others, own in series.items():
            sentence = _largest(own, key)
            yield f"With {others}, {sentence}" if others else sentence[0].upper() + sentence[1:]
    else:
        for verdict, opening in _OPENINGS.items():
            if own := [result for result in judged if result.values["fits"] == verdict]:
                own.sort(key=_peak_mib, reverse=verdict == "yes")  # nearest to the limit first
                where = f" {'to' if verdict == 'close' else 'in'} {_limit(own)}"
                yield f"{opening}{where}: {listed(own, names)}."


def _size_key(results: Sequence[Result]) -> str | None:
    """Of the swept keys of whole numbers that change the peak, the one with the most values."""
    amounts = {}
    for key in varying([result.labels for result in results]):
        values = [result.labels[key] for result in results]
        if key not in _NOT_SIZES and all(type(value) is int for value in values):
            series = _series(results, key).values()
            if any(_peak_mib(own[-1]) > _peak_mib(own[0]) for own in series):
                amounts[key] = len(set(values))
    return max(amounts, key=amounts.__getitem__, default=None)


def _series(results: Sequence[Result], key: str) -> dict[str, list[Result]]:
    """The points in rising order of `key`, by their other values."""
    others = [other for other in varying([result.labels for result in results]) if other != key]
    series = defaultdict(list)
    for result in results:
        series[" ".join(f"{k}={show(result.labels[k])}" for k in others)].append(result)
    return {name: sorted(own, key=lambda r: r.labels[key]) for name, own in series.items()}


def _largest(rising: Sequence[Result], key: str) -> str:
    fitting, close = ([r for r in rising if r.values["fits"] == word] for word in ("yes", "close"))
    limit = _limit(rising)
    if not fitting:
        sentence = f"no {key} tried {'is sure to fit' if close else 'fits'} in {limit}."
    else:
        best = fitting[-1]
        sentence = (
            f"the largest {key} tried that fits in {limit} is {best.labels[key]}, "
            f"with {_peak(best)}."
        )
    if close:
        sentence += f" Close: {listed(close, {r: f'{key}={r.labels[key]}' for r in close})}."
    return sentence


def _without_limit(results: Sequence[Result], names: Titles) -> Iterator[str]:
    if not results:
        return
    most = max(results, key=lambda result: result.values["predicted_safe_mib"])
    who = f"{names[most]} needs most, and has" if len(names) > 1 else "A step has"
    safe_gib = math.ceil(10 * most.values["predicted_safe_mib"] / 1024) / 10
    yield f"{who} {_peak(most)}. With margins, it fits in {safe_gib:,g} GiB."


def _peak_mib(result: Result) -> float:
    return result.values["predicted_peak_mib"]


def _peak(result: Result) -> str:
    said = f"a predicted peak of {text.size(_peak_mib(result))}"
    startup = text.size(result.values["predicted_startup_peak_mib"])
    is_higher = result.values["predicted_startup_peak_mib"] > _peak_mib(result)
    return f"{said} ({startup} as it starts)" if is_higher and startup not in said else said


def _limit(results: Sequence[Result]) -> str:
    limits = {result.values["limit_mib"] for result in results}
    return text.size(limits.pop()) if len(limits) == 1 else "its limit"
