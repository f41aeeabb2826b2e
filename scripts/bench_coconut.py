"""Is Coconut as cheap as a plain cached loop, and does a window save what it should?

    python scripts/bench_coconut.py

Three steps take turns on the CPU in one process: the plain loop, our full BPTT and our W = 1.
Exits with 1 if a ratio misses its target. The targets hold for the default depth and batch.
"""

import argparse
import inspect
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

from mlbench.data.graphs import Vocabulary, make_batch, star
from mlbench.models.coconut import Coconut


def plain_loss(model: GPT2LMHeadModel, batch: dict[str, Tensor], depth: int) -> Tensor:
    """Stock GPT-2 called pass by pass with its cache, with logits for the answer only."""
    body = model.transformer
    keyword = (
        "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"
    )
    cache = {keyword: DynamicCache(config=model.config)}
    prompt = batch["input_ids"].shape[1] - depth - 1
    hidden, start = body.wte(batch["input_ids"][:, :prompt]), 0
    for stop in range(prompt, prompt + depth + 1):
        hidden = body(
            inputs_embeds=hidden,
            attention_mask=batch["attention_mask"][:, :stop],
            position_ids=batch["position_ids"][:, start:stop],
            use_cache=True,
            **cache,
        ).last_hidden_state[:, -1:]
        start = stop
    return F.cross_entropy(model.lm_head(hidden[:, 0]), batch["labels"][:, -1])


def peak_mib(model: GPT2LMHeadModel, loss: Callable[[], Tensor]) -> float:
    """The weights, and the most that one step allocates on top of them."""
    model.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss().backward()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return (weights + max(accumulate(event.nbytes() for event in events))) / 2**20


def time_ratio(times: list[float], baseline: list[float]) -> tuple[float, float, float]:
    """The geometric mean of the per-round ratios, and its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(times, baseline, strict=True)]
    mean, margin = statistics.fmean(logs), stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()
    if args.rounds < 3 or args.depth < 2 or args.batch_size < 1:
        parser.error("give at least 3 rounds, a depth of 2 and a batch of 1")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    torch.manual_seed(0)
    rng = random.Random(0)
    graphs = [star(20, rng) for _ in range(args.batch_size)]
    tokens = Vocabulary(graphs)
    batch = make_batch(graphs, args.depth, tokens)
    ids = {"vocab_size": tokens.size, "bos_token_id": None, "eos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=8, n_embd=768, **ids))
    full, windowed = Coconut(model, tokens.latent), Coconut(model, tokens.latent, window=1)
    losses = {
        "plain": lambda: plain_loss(model, batch, args.depth),
        "full": lambda: full(**batch),
        "W=1": lambda: windowed(**batch),
    }
    model.eval()
    with torch.no_grad():
        torch.testing.assert_close(losses["full"](), losses["plain"]())
    model.train()

    peaks = {name: peak_mib(model, loss) for name, loss in losses.items()}  # also the warm-up
    times: dict[str, list[float]] = {name: [] for name in losses}
    for _ in range(args.rounds):
        for name in rng.sample(list(losses), len(losses)):
            model.zero_grad()
            start = time.perf_counter()
            losses[name]().backward()
            times[name].append(time.perf_counter() - start)

    print(f"D = {args.depth}, batch {args.batch_size}, {torch.get_num_threads()} threads")
    for name in losses:
        print(f"{name:6}{statistics.median(times[name]) * 1e3:7.0f} ms{peaks[name]:8.1f} MiB")
    ratio, low, high = time_ratio(times["full"], times["plain"])
    memory = peaks["full"] / peaks["plain"]
    # Both run the same kernels, so "no slower" can only mean "not measurably slower".
    results = {
        f"time   full / plain {ratio:.3f} [{low:.3f}, {high:.3f}], not above 1": low <= 1,
        f"memory full / plain {memory:.3f}, at most 1": round(memory, 3) <= 1,
    }
    ratio, low, high = time_ratio(times["W=1"], times["full"])
    memory = peaks["W=1"] / peaks["full"]
    results |= {
        f"time   W=1 / full   {ratio:.3f} [{low:.3f}, {high:.3f}], under 0.6": ratio < 0.6,
        f"memory W=1 / full   {memory:.3f}, under 0.6": memory < 0.6,
    }
    for line, met in results.items():
        print(f"{line}: {'met' if met else 'MISSED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
