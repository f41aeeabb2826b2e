"""lm_generate: what it generates, how it is timed, and what it refuses."""

from types import SimpleNamespace

import pytest
import torch
from conftest import ONCE
from fake_queue import Queue
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

import mlbench
from mlbench.core.errors import Skip, UserError
from mlbench.models import hf
from mlbench.results.metrics import stream_columns
from mlbench.worker.precision import Precision
from mlbench.workloads.lm_generate import LMGenerate, Transcript, token_drift

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
LLAMA = SIZES | {
    "model_type": "llama",
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,  # so that the text does not settle on one token
}
TINY = ["workload=lm_generate", "model=minimind_tiny", "sweep.prompt_len=5", "sweep.new_tokens=4"]
WORDS = ["?", "Grüße,", '"Welt"', "it's", "你好"]
TEXT = 'Grüße, "Welt" it\'s 你好'


def llama(seed=0):
    torch.manual_seed(seed)
    return hf.causal_lm(**LLAMA)


def build(model=None, weights="fp32", autocast=None, compile=False, **sweep):
    sweep = {"batch_size": 2, "prompt_len": 5, "new_tokens": 8} | sweep
    model = model or llama()
    torch.manual_seed(0)
    return LMGenerate(model, CPU, Precision(CPU, weights, autocast), compile, **sweep)


def preflight(model=LLAMA, compile=False, **sweep):
    described = {"_target_": "mlbench.models.hf.causal_lm"} | model
    return LMGenerate.preflight(described, compile, **{"prompt_len": None, "new_tokens": 4} | sweep)


@torch.no_grad()
def greedy_without_a_cache(model, text, new_tokens):
    for _ in range(new_tokens):
        following = model(text, use_cache=False).logits[:, -1].argmax(-1, keepdim=True)
        text = torch.cat([text, following], dim=1)
    return text


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    llama().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_it_is_greedy_and_exact_whatever_the_checkpoint_asks(cache, attention):
    plain = build()
    expected = greedy_without_a_cache(plain.model, plain.prompt, 8)
    model, early = llama(), expected[0, 6].item()
    model.config.eos_token_id = early
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=5.0,
        num_beams=3,
        num_return_sequences=2,
        repetition_penalty=9.0,
        suppress_tokens=[expected[1, 5].item()],
        eos_token_id=early,
        pad_token_id=expected[0, 0].item(),
        max_new_tokens=2,
        cache_implementation="static",
    )
    workload = build(model, cache=cache, attention=attention)
    assert torch.equal(workload.step(), expected) and torch.equal(workload.step(), expected)
    assert workload.facts()["attention_used"] == attention


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("weights", "width"), [("fp32", 4), ("bf16", 2)])
def test_the_cache_holds_a_key_and_a_value_for_all_but_the_last_token(cache, weights, width):
    workload = build(weights=weights, cache=cache, batch_size=3)
    workload.step()
    layers, shared_heads, head_size, positions = 2, 1, 16, 5 + 8 - 1
    expected = 2 * layers * 3 * shared_heads * positions * head_size * width
    assert workload.facts()["cache_mib"] * 2**20 == expected


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_autocast_works_with_either_cache(cache):
    workload = build(autocast="bf16", cache=cache)
    try:
        workload.step()
    except Skip as skip:  # as in transformers 5.17, whose static cache has one dtype
        assert cache == "static" and "under autocast" in str(skip)
        pytest.skip(str(skip))
    assert 0 < workload.drift(workload.output(), build().output())["drift_rel"] < 0.2


def test_a_cache_that_the_model_ignores_is_skipped():
    model = hf.causal_lm(model_type="rwkv", hidden_size=8, num_hidden_layers=2, vocab_size=16)
    with pytest.raises(Skip, match="cannot generate with a static cache"):
        build(model, cache="static").step()
    workload = build(model)
    workload.step()
    assert workload.facts()["cache_mib"] is None and workload.facts()["cache_mib_reason"]


@pytest.mark.parametrize(
    ("compile", "modes"), [(False, []), (True, ["default"]), ("max-autotune", ["max-autotune"])]
)
def test_a_static_cache_compiles_only_when_asked(monkeypatch, compile, modes):
    asked = []
    monkeypatch.setattr(torch, "compile", lambda call, mode, **_: asked.append(mode) or call)
    workload = build(cache="static", compile=compile)
    workload.step()
    assert asked == modes
    # Where transformers would compile by itself.
    on_gpu = SimpleNamespace(device=torch.device("cuda"), config=workload.model.config)
    caches = dict.fromkeys(["cache", "past_key_values"], SimpleNamespace(is_compileable=True))
    would_compile = type(workload.model)._valid_auto_compile_criteria
    assert would_compile(on_gpu, caches, workload.model.generation_config) == bool(compile)


@pytest.mark.parametrize("sweep", [{"cache": "dynamic"}, {"cache": "static", "new_tokens": 1}])
def test_compile_is_skipped_where_it_would_do_nothing(sweep):
    with pytest.raises(Skip, match="compile"):
        preflight(compile=True, prompt_len=5, **sweep)


@pytest.mark.parametrize("marks_wait", [False, True], ids=["events", "waits"])
def test_each_token_gets_its_own_work_on_a_device_that_runs_behind(marks_wait):
    device, workload = Queue(marks_wait), build(new_tokens=4)
    workload.model.lm_head.register_forward_hook(lambda *_: device.work(next(costs)))
    costs = iter([50, 2, 3, 7] * 5)
    device.work(500)  # left over from the build
    timed = device.timer(workload.step, latency=True).time(2, lead_in=1)
    assert timed.streams_ms == {"token": [[50, 2, 3, 7]] * 2}
    assert timed.calls_ms == pytest.approx([62, 62])


def columns_of(*streams, tokens):
    rounds = [SimpleNamespace(streams_ms={"token": [waits]}) for waits in streams]
    record = SimpleNamespace(
        timing=SimpleNamespace(sets=[SimpleNamespace(rounds=rounds)]),
        config={"rules": {"streams": {"token": {"unit": "tokens", "rate": "decode_per_s"}}}},
        counts={"tokens": tokens},
    )
    return stream_columns(record)


def test_the_columns_from_known_waits():
    slow_last = [4.0] * 9 + [14.0]
    row = columns_of([50, *slow_last], [60, *slow_last], [900, *slow_last], tokens=3 * 11)
    assert row == {"first_token_ms": 60, "token_ms": 5, "token_p95_ms": 14, "decode_per_s": 600}


def test_drift_follows_the_baselines_text():
    baseline, other = build(), build(cache="static", attention="eager")
    with torch.no_grad():
        other.model.lm_head.weight += 0.15 * torch.randn_like(other.model.lm_head.weight)
        text = baseline.step()
        own, theirs = (w.model(text[:, :-1]).logits[:, 4:] for w in (other, baseline))
    agreement = (own.argmax(-1) == text[:, 5:]).float().mean().item()
    assert (other.step() == text)[:, 5:].float().mean() < agreement < 1
    output, lengths = other.output(), []
    other.model.lm_head.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1]))
    assert other.drift(output, baseline.output()) == pytest.approx(
        {
            "token_agreement": agreement,
            "drift_max": (own - theirs)[0].abs().max().item(),
            "drift_rel": ((own - theirs)[0].norm() / theirs[0].norm()).item(),
        },
        rel=1e-3,
    )
    assert lengths == [1] * 8  # through the cache, one token at a time


def test_logits_that_are_not_finite_give_no_drift():
    good, bad = Transcript(1), Transcript(1)
    good(None, torch.tensor([[1, -torch.inf], [1, 0]]))
    bad(None, torch.tensor([[1, -torch.inf], [torch.nan, 0]]))
    assert token_drift(good.output(), good.output())["drift_rel"] == 0
    found = token_drift(bad.output(), good.output())
    assert found["token_agreement"] is None and "not finite" in found["drift_reason"]


def test_a_text_is_tokenized_cut_and_repeated(checkpoint, tmp_path):
    (file := tmp_path / "prompt.txt").write_text(TEXT, encoding="utf-8")
    whole = build(hf.causal_lm(checkpoint), prompt=TEXT, prompt_len=None)
    assert whole.prompt.tolist() == [[1, 2, 3, 4]] * 2
    cut = build(hf.causal_lm(checkpoint), prompt_file=str(file), prompt_len=2)
    assert cut.prompt.tolist() == [[1, 2]] * 2
    before = preflight({"name": checkpoint}, prompt_file=str(file))
    file.write_text(TEXT[::-1], encoding="utf-8")
    assert preflight({"name": checkpoint}, prompt_file=str(file)) != before
    with pytest.raises(UserError, match="changed during the run"):
        build(hf.causal_lm(checkpoint), prompt_file=str(file), **before)


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ({"prompt_len": 29}, "do not fit the model's 32 positions"),
        ({"prompt": "it's " * 29}, "A prompt of 29 tokens"),
        ({"prompt": TEXT, "prompt_len": 5}, "only 4 tokens"),
        ({"prompt": ""}, "is empty"),
        ({"prompt": " "}, "finds no token"),
        ({"prompt": 12}, "not text"),
        ({"prompt": "a", "prompt_file": "b"}, "both set"),
        ({"prompt_file": "missing.txt"}, "Cannot read missing.txt"),
    ],
)
def test_a_wrong_prompt_is_refused_before_any_build(checkpoint, sweep, said):
    with pytest.raises(UserError, match=said):
        preflight({"name": checkpoint}, **sweep)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", None])
def test_a_text_needs_a_tokenizer(tmp_path, kind):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    with pytest.raises(UserError, match="tokenizer"):
        preflight({"name": str(tmp_path)} if kind else LLAMA, prompt="Hello")


def test_a_sweep_has_every_column_and_one_token_has_no_pace(run):
    one, four = run(*TINY[:-1], "sweep.new_tokens=1,4", "sweep.batch_size=2", *ONCE)
    assert one.values["first_token_ms"] > 0 and one.values["token_ms"] is None
    assert one.values["token_ms_reason"] == "no token follows the first"
    [waits] = four.record.timing.sets[0].rounds[0].streams_ms["token"]
    assert len(waits) == 4 and four.values["first_token_ms"] == waits[0]
    assert four.values["decode_tokens_per_s"] == pytest.approx(1000 * 2 * 3 / sum(waits[1:]))
    assert four.values["cache_mib"] * 2**20 == 2 * 2 * 2 * 8 * 16 * 4


def test_a_typed_text_reaches_the_model_and_has_drift(run, checkpoint):
    model = ["model=hf", f"model.name={checkpoint}", "model.pretrained=true"]
    text = "workload.prompt='" + TEXT.replace("'", "\\'") + "'"
    results = run(TINY[0], *model, text, "sweep.new_tokens=3", "precision=bf16_weights", *ONCE)
    rows = {result.labels["precision"]: result for result in results}
    assert rows["bf16_weights"].record.config["sweep"]["prompt_len"] == 4
    assert rows["fp32"].values["token_agreement"] == 1 and rows["fp32"].values["drift_rel"] == 0
    assert rows["bf16_weights"].values["drift_rel"] > 0


def test_estimate_predicts_the_measured_peak(command, run):
    sizes = [*TINY[:2], "sweep.prompt_len=64", "sweep.new_tokens=3", "sweep.batch_size=4"]
    assert command("estimate", *sizes, "device=cpu", "device.threads=1").returncode == 0
    [predicted] = mlbench.load("outputs").predicted_peak_mib
    [measured] = run(*sizes, *ONCE)
    assert predicted == pytest.approx(measured.values["peak_mib"], rel=0.05)
