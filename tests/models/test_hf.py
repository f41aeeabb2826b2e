import importlib
import json
import random
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch
from fake_workers import FakeWorker
from hydra.utils import instantiate
from training_support import built, composed, config_of, preflighted, stepped, weights_of

from mlbench.core import protocol
from mlbench.core.errors import Skip, UserError
from mlbench.models.hf import causal_lm
from mlbench.models.hf_source import read_config
from mlbench.worker.setup import preflight
from mlbench.workloads.lm_train import LMTrain

LLAMA = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 32,
    "max_position_embeddings": 16,
}
LLAMA_PARAMS = 2 * 32 * 8 + 4 * 8 * 8 + 3 * 8 * 16 + 3 * 8
NEW, OLD = "a" * 40, "b" * 40
HF = ("workload=lm_train", "model=hf", "sweep.batch_size=2", "sweep.seq_len=8")


class FakeHub:
    """Answers the hub client's requests in this process, with no socket."""

    def __init__(self):
        self.http = importlib.import_module(type(hub.get_session()).__module__.partition(".")[0])
        self.reachable, self.requests = True, 0
        self.refusal = 401, {"X-Error-Code": "RepoNotFound"}
        self.configs = {"main/config.json": (NEW, LLAMA)}  # of acme/tiny

    def __call__(self, request):
        self.requests += 1
        if not self.reachable:
            raise self.http.ConnectError("Network is unreachable")
        if found := self.configs.get(request.url.path.removeprefix("/acme/tiny/resolve/")):
            commit, config = found
            headers = {"X-Repo-Commit": commit, "ETag": commit}
            return self.http.Response(200, headers=headers, json=config)
        status, headers = self.refusal
        return self.http.Response(status, headers=headers)


@pytest.fixture(autouse=True)
def fake_hub(monkeypatch, tmp_path):
    fake, session = FakeHub(), hub.get_session()
    monkeypatch.setattr(session, "_transport", fake.http.MockTransport(fake))
    monkeypatch.setattr(session, "_mounts", {})  # proxies
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    return fake


def count(model):
    return sum(param.numel() for param in model.parameters())


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("overrides", "params"),
    [
        ("model=minimind", 63_912_192),
        # Heads of 64 and an MLP of 1664 follow from the width.
        (
            "model=minimind model.hidden_size=512 model.num_hidden_layers=2",
            6400 * 512 + 2 * (3 * 512**2 + 3 * 512 * 1664 + 2 * 512 + 2 * 64) + 512,
        ),
        ("model=decoder", (16_000 + 512) * 512 + 6 * (12 * 512**2 + 13 * 512) + 2 * 512),
        ("model=decoder_small", (4000 + 512) * 128 + 2 * (12 * 128**2 + 13 * 128) + 2 * 128),
    ],
)
def test_parameter_counts(overrides, params):
    config = composed("workload=lm_train", *overrides.split())
    with torch.device("meta"):
        assert count(instantiate(config.model)) == params


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden_size=100", "multiple of 16"),
        ("model.num_hidden_layers=0", "whole number from 1"),
        ("model.num_key_value_heads=3", "cannot share 3"),
        ("+model.num_hiden_layers=2", r"Did you mean model\.num_hidden_layers"),
        ("+model.dtype=bfloat16", "with precision="),
        ("model=hf", "has no name"),
    ],
)
def test_bad_model_settings_are_refused_before_anything_is_built(override, message):
    with pytest.raises(UserError, match=message):
        preflighted("workload=lm_train", override)


def test_directory_and_config_file_give_one_model_in_fp32(tmp_path, fake_hub):
    folder = write_config(tmp_path, dtype="bfloat16")
    one, other = (built(*HF, f"model.name={name}") for name in (folder, f"{folder}/config.json"))
    assert torch.equal(one.output(), other.output())
    assert (count(one.model), one.model.dtype) == (LLAMA_PARAMS, torch.float32)
    assert stepped(one, 3).warnings() == []
    assert fake_hub.requests == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_reads_the_same_however_it_is_saved(tmp_path, encoding):
    text = json.dumps(LLAMA, indent="\t").replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_config(str(tmp_path)) == LLAMA


def test_damaged_config_gives_a_dict_or_a_message_that_names_the_file(tmp_path):
    chance, path, refused = random.Random(0), tmp_path / "config.json", 0
    for _ in range(300):
        data = bytearray(json.dumps(LLAMA).encode())
        start = chance.randrange(len(data))
        data[start : start + chance.choice([0, 1, 1000])] = chance.randbytes(chance.randrange(3))
        path.write_bytes(data)
        try:
            assert "model_type" in read_config(str(path))
        except UserError as error:
            assert str(path) in str(error)
            refused += 1
    assert 0 < refused < 300


def test_pretrained_loads_the_stored_weights_and_random_does_not(tmp_path):
    saved = causal_lm(write_config(tmp_path)).to(torch.bfloat16)
    saved.save_pretrained(tmp_path)
    pretrained = (*HF, f"model.name={tmp_path}", "model.pretrained=true")
    assert torch.equal(weights_of(built(*pretrained).model), weights_of(saved).float())
    assert built(*pretrained, "precision=stored").model.dtype is torch.bfloat16
    assert not torch.equal(weights_of(causal_lm(str(tmp_path))), weights_of(saved).float())
    with pytest.raises(UserError, match="no weights that fit 9 tensors"):
        built(*pretrained, "+model.num_hidden_layers=2")

    saved.half().save_pretrained(tmp_path)
    with pytest.raises(Skip, match="fp16 weights"):
        built(*pretrained, "precision=stored")


def test_pretrained_without_weights_says_how_to_do_without(tmp_path):
    with pytest.raises(UserError, match=r"Cannot load the weights.*\n.*pretrained=false"):
        causal_lm(write_config(tmp_path), pretrained=True)


def test_code_that_comes_with_a_model_does_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text("raise AssertionError('it ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert count(causal_lm(write_config(tmp_path, auto_map=auto_map))) == LLAMA_PARAMS
    folder = write_config(tmp_path, auto_map=auto_map, model_type="own")
    with pytest.raises(UserError, match=r"add model\.trust_remote_code=true"):
        causal_lm(folder)
    with pytest.raises(UserError, match="Give true or false"):
        causal_lm(folder, trust_remote_code="no")


def test_model_of_another_kind_is_refused(tmp_path):
    with pytest.raises(UserError, match="'vit', which is not a causal language model"):
        causal_lm(write_config(tmp_path, model_type="vit"))


def test_hub_model_needs_only_its_config_and_the_network_only_once(fake_hub):
    assert count(causal_lm("acme/tiny")) == LLAMA_PARAMS
    fake_hub.reachable, fake_hub.requests = False, 0
    assert count(causal_lm("acme/tiny")) == LLAMA_PARAMS
    assert fake_hub.requests == 0


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", r"no file or directory 'acme/other'.*\nCheck model\.name"),
        (404, "EntryNotFound", r"config\.json is not cached.*Entry Not Found"),
        (403, "GatedRepo", r"gated repo.*\n.*hf auth login"),
        (400, "Other", "Bad request"),
    ],
)
def test_unknown_or_closed_hub_model_is_explained(fake_hub, status, code, message):
    fake_hub.refusal = status, {"X-Error-Code": code}
    with pytest.raises(UserError, match=message):
        preflighted(*HF, "model.name=acme/other")


def test_no_network_is_said_after_one_try(fake_hub):
    fake_hub.reachable = False
    with pytest.raises(UserError, match=r"not cached.*Network is unreachable\n.*the network"):
        preflighted(*HF, "model.name=acme/tiny")
    assert fake_hub.requests == 1


def test_offline_mode_is_named_as_the_cause(fake_hub, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"offline mode.*HF_HUB_OFFLINE"):
        preflighted(*HF, "model.name=acme/tiny")
    assert fake_hub.requests == 0


@pytest.mark.parametrize("name", ["absent.json", "./absent/model/folder"])
def test_absent_path_is_not_looked_for_on_the_hub(fake_hub, name):
    with pytest.raises(UserError, match="There is no file or directory"):
        causal_lm(name)
    assert fake_hub.requests == 0


def test_no_network_for_the_weights_of_a_cached_config_is_said_after_one_try(fake_hub):
    causal_lm("acme/tiny")
    fake_hub.reachable, fake_hub.requests = False, 0
    with pytest.raises(UserError, match=r"Network is unreachable\n.*pretrained=false"):
        causal_lm("acme/tiny", pretrained=True)
    assert fake_hub.requests == 1


def test_revision_and_subfolder_choose_the_config_and_give_its_commit(fake_hub):
    fake_hub.configs["v1/steps/500/config.json"] = OLD, LLAMA | {"vocab_size": 40}
    chosen = (*HF, "model.name=acme/tiny", "model.revision=v1", "model.subfolder=steps/500/")
    assert preflight(LMTrain, config_of(*chosen)) == {"model.commit": OLD}
    assert preflight(LMTrain, config_of(*HF, "model.name=acme/tiny")) == {"model.commit": NEW}
    fake_hub.reachable = False
    assert count(built(*chosen).model) == LLAMA_PARAMS + 2 * 8 * 8


def test_subfolder_of_a_directory(tmp_path):
    saved = causal_lm(write_config(tmp_path), vocab_size=40)
    saved.save_pretrained(tmp_path / "500")
    loaded = causal_lm(str(tmp_path), pretrained=True, subfolder=500)
    assert torch.equal(weights_of(loaded), weights_of(saved))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.name=acme/tiny model.revision=v9", r"Revision Not Found.*v9.*\n.*model\.revision"),
        ("model.name=acme/tiny model.revision=1.10", "in quotes"),
        ("model.name=acme/tiny model.subfolder=../other", "a folder inside the model"),
        ("model.name=acme/tiny +model.commit=abc", r"with model\.revision"),
        ("model.name={} model.revision=v1", "no effect, since .* is on this computer"),
        ("model.name={}/config.json model.subfolder=a", "no effect, since .* is a file"),
        ("+model.model_type=gpt2 model.revision=v1", "no effect without a name"),
    ],
)
def test_bad_revision_or_subfolder_is_refused(fake_hub, tmp_path, overrides, message):
    fake_hub.refusal = 404, {"X-Error-Code": "RevisionNotFound"}
    with pytest.raises(UserError, match=message):
        preflighted(*HF, *overrides.format(write_config(tmp_path)).split())


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (401, {"X-Error-Code": "GatedRepo"}),
        (403, {"X-Error-Message": "Please enable access to public gated repositories"}),
    ],
)
def test_gated_weights_beside_an_open_config(fake_hub, status, headers):
    fake_hub.refusal = status, headers
    assert count(built(*HF, "model.name=acme/tiny").model) == LLAMA_PARAMS
    with pytest.raises(UserError, match=r"weights of acme/tiny.*gated repo.*\n.*hf auth login"):
        preflighted(*HF, "model.name=acme/tiny", "model.pretrained=true")


def save_as(layout, folder):
    """Returns the model, and the file of that layout to spoil."""
    model = causal_lm(write_config(folder))
    if layout == "bin":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size=10**6 if layout == "whole" else 2000)
    pattern = {"bin": "*.bin", "index": "*.index.json"}.get(layout, "*.safetensors")
    return model, max(folder.glob(pattern))


@pytest.mark.parametrize("layout", ["whole", "shard", "index", "bin"])
def test_spoilt_weights_are_named_before_anything_is_built(tmp_path, layout):
    saved, path = save_as(layout, tmp_path)
    assert torch.equal(weights_of(causal_lm(str(tmp_path), pretrained=True)), weights_of(saved))
    config = config_of(*HF, f"model.name={tmp_path}", "model.pretrained=true")
    for content, message in (
        (path.read_bytes()[:-30], "is truncated or damaged.*download it again"),
        (b"", "is truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer.*git lfs pull"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"{path.name} {message}"):
            preflight(LMTrain, config)


def cache_commit(commit, subfolder="", **changes):
    """Saves a model in the hub's cache as acme/tiny, and moves `main` to it."""
    repository = Path(hub.constants.HF_HUB_CACHE) / "models--acme--tiny"
    model = causal_lm(**LLAMA | changes)
    model.save_pretrained(repository / "snapshots" / commit / subfolder)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return model


def test_a_planned_commit_is_loaded_after_its_branch_has_moved(fake_hub):
    old, new = cache_commit(OLD, "final"), cache_commit(NEW, "final", vocab_size=40)
    for commit, saved in ((OLD, old), (None, new)):
        loaded = causal_lm("acme/tiny", pretrained=True, subfolder="final", commit=commit)
        assert torch.equal(weights_of(loaded), weights_of(saved))
    assert fake_hub.requests == 0


def test_truncated_weights_in_the_cache_come_with_the_command_that_fetches_them(tmp_path):
    cache_commit(NEW)
    [path] = tmp_path.rglob("model.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    command = f"hf download acme/tiny model.safetensors --revision {NEW} --force-download"
    with pytest.raises(UserError, match=command):
        causal_lm("acme/tiny", pretrained=True)


@pytest.mark.slow
def test_the_record_has_the_commit(run, tmp_path):
    offline = (f"+env.vars.HF_HUB_CACHE={tmp_path}/cache", "+env.vars.HF_HUB_OFFLINE=1")
    cache_commit(OLD)
    [result] = run(*HF, "model.name=acme/tiny", "model.pretrained=true", *offline)
    assert (result.record.status, result.record.config["model"]["commit"]) == ("ok", OLD)
    assert f"acme/tiny is at commit {OLD}" in result.record.notes


def test_a_sweep_has_one_commit_and_is_measured_again_at_another(simulate, fake, monkeypatch):
    ask, found = FakeWorker.ask, []

    def answer(worker, command, *rest, **options):
        match command:
            case protocol.DescribeClass():
                return protocol.ClassInfo(["device", "model"], [], True)
            case protocol.Preflight():
                return {"model.commit": found.pop(0)}
        return ask(worker, command, *rest, **options)

    def commits_loaded(*at_each_preflight):
        found[:] = at_each_preflight
        fake.log.clear()
        outcome = simulate("model=hf", "model.name=acme/tiny", "+sweep.n=1,2")
        ids.append([result.record.id for result in outcome.results])
        return {c.config["model"]["commit"] for _, c in fake.log if type(c) is protocol.Configure}

    ids = []
    monkeypatch.setattr(FakeWorker, "ask", answer)
    assert commits_loaded(OLD, NEW) == {OLD}  # the branch moves while the sweep is planned
    assert commits_loaded(OLD, OLD) == set()
    assert commits_loaded(NEW, NEW) == {NEW}
    assert len(ids[0]) == 2 and ids[0] == ids[2]
