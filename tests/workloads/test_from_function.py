import functools
import pickle
import subprocess
import sys

import pytest
import torch
from places import ROOT
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from training_support import (
    CPU,
    OPTIMIZERS,
    built_from,
    config_of,
    listening,
    optimizer,
    precision,
    stepped,
    weights_of,
)

from mlbench.core.errors import Skip, UserError
from mlbench.models.hf import causal_lm
from mlbench.worker.drift import default_drift
from mlbench.worker.precision import enforce
from mlbench.worker.setup import describe_class
from mlbench.workloads.from_function import inference, training


def classifier(batch_size=6, width=8):
    module = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
    return module, (torch.randn(batch_size, 4), torch.randint(3, (batch_size,))), cross_entropy


def predictor(batch_size=6):
    return nn.Sequential(nn.Linear(4, 3), nn.Dropout()), torch.randn(batch_size, 4)


Train = training(classifier)


def train(function, mode="fp32", rule=None, **keys):
    torch.manual_seed(0)
    rule = rule or optimizer()
    return training(function)(device=CPU, precision=precision(mode), optimizer=rule, **keys)


def infer(function, mode="fp32", **keys):
    torch.manual_seed(0)
    return inference(function)(device=CPU, precision=precision(mode), **keys)


def test_training_is_the_loop_that_the_user_would_write():
    torch.manual_seed(0)
    module, (inputs, labels), loss = classifier(batch_size=5)
    workload, adamw = train(classifier, batch_size=5), torch.optim.AdamW(module.parameters(), 5e-4)
    assert torch.equal(workload.output(), module(inputs))
    for _ in range(3):
        adamw.zero_grad()
        loss(module(inputs), labels).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        adamw.step()
    with listening() as seen:
        stepped(workload, 3)
    assert torch.equal(weights_of(workload.model), weights_of(module))
    assert [name for name, _ in seen] == ["forward", "backward", "optimizer"] * 3
    assert workload.counts == {"samples": 5}


def test_inference_is_one_call_without_dropout_or_gradients():
    torch.manual_seed(0)
    module, inputs = predictor(batch_size=2)
    workload = infer(predictor, batch_size=2)
    (output,) = workload.output().values()
    assert torch.equal(output, module[0](inputs))
    assert not output.requires_grad
    with listening() as seen:
        workload.step()
    assert (seen, workload.counts, workload.latency) == ([("forward", 1)], {"samples": 2}, True)


def test_a_worker_sees_the_functions_keys_and_only_the_settings_that_have_an_effect():
    described = describe_class(Train)
    settings = ["device", "precision", "compile", "optimizer", "accumulate", "clip_norm"]
    assert described.named == [*settings, "parallel", "batch_size", "width"]
    assert not described.takes_any
    assert Train.task_keys == ("batch_size", "width")
    described = describe_class(inference(lambda size: None))
    assert described.named == [*settings[:3], "size"]
    assert described.required == ["device", "precision", "size"]


def test_a_worker_builds_it_from_a_config():
    config = config_of("workload=custom", f"workload._target_={__name__}.Train", "optimizer=lion")
    config["sweep"] = {"width": 5, "accumulate": 2}
    workload = built_from(config)
    assert (workload.model[0].out_features, type(workload.optimizer).__name__) == (5, "Lion")
    assert stepped(workload, 3).facts()["state_multiple"] == 1


def test_function_gets_the_settings_that_it_names():
    def wrap(model, device):
        return model, torch.ones(2, 4, device=device)

    model = nn.Linear(4, 1)
    assert infer(wrap, model=model).model is model
    assert inference(wrap).task_keys == ()


def test_class_made_in_another_process_at_a_prompt_works_here():
    code = """
import sys, cloudpickle, torch
from mlbench.workloads.from_function import inference, training
class Net(torch.nn.Linear): pass
@training
def net(batch_size=2):
    return Net(4, 1), torch.ones(batch_size, 4), torch.mean
sys.stdout.buffer.write(cloudpickle.dumps([net, inference(lambda: (Net(4, 1), torch.ones(3, 4)))]))
"""
    root = ROOT
    made = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, cwd=root)
    net, predict = pickle.loads(made.stdout)
    assert (net.__name__, describe_class(net).named[-1]) == ("net", "batch_size")
    workload = net(device=CPU, precision=precision(), optimizer=optimizer(), batch_size=5)
    assert (stepped(workload, 3).warnings(), workload.counts) == ([], {"samples": 5})
    assert predict(device=CPU, precision=precision()).output()["0"].shape == (3, 1)


@pytest.mark.parametrize(
    ("make", "function", "mode"),
    [
        *((train, classifier, mode) for mode in ("fp16", "bf16", "bf16_weights")),
        *((infer, predictor, mode) for mode in ("fp16", "bf16", "bf16_weights", "fp16_weights")),
    ],
)
def test_precision_satisfies_the_probe_and_shows_in_the_drift(make, function, mode):
    workload = make(function, mode)
    found = default_drift(workload.output(), make(function).output())["drift_rel"]
    rounding = 2**-11 if mode.startswith("fp16") else 2**-8
    assert rounding / 4 < found < rounding * 4
    with enforce(workload.precision):
        workload.step()
    assert (workload.model[0].weight.itemsize == 2) == mode.endswith("_weights")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_a_classifier(name):
    workload = train(classifier, rule=optimizer(name))
    (batch,) = workload._micro_batches
    before = workload._loss(batch)
    assert stepped(workload, 5)._loss(batch) < before


@pytest.mark.parametrize(("make", "function"), [(train, classifier), (infer, predictor)])
def test_compile_makes_one_graph_for_the_step(monkeypatch, make, function):
    graphs = []
    eagerly = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g)
    monkeypatch.setattr(torch, "compile", eagerly)
    workload = stepped(make(function, compile=True), 3)
    assert len(graphs) == 1
    assert default_drift(workload.output(), stepped(make(function), 3).output())["drift_max"] < 1e-6
    torch.compiler.reset()


@pytest.mark.parametrize(
    "loss",
    [mse_loss, nn.MSELoss(reduction="sum"), functools.partial(mse_loss, reduction="sum")],
    ids=["mean", "summing module", "summing partial"],
)
def test_accumulation_equals_the_full_batch(loss):
    def regression():
        return nn.Linear(4, 2), (torch.randn(7, 4), torch.randn(7, 2)), loss

    whole, parts = (train(regression, accumulate=n) for n in (1, 3))
    torch.testing.assert_close(parts.output(), whole.output())
    assert stepped(parts, 3).facts()["loss"] == pytest.approx(stepped(whole, 3).facts()["loss"])


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b, y: (a, b, y),
        lambda a, b, y: [(a, b), y],
        lambda a, b, y: ({"input2": b, "input1": a}, y),
        lambda a, b, y: (a.double(), b.requires_grad_().exp().log(), y.double()),
    ],
)
def test_batches_are_unpacked_into_the_call(pack):
    def bilinear():
        return nn.Bilinear(2, 3, 1), (torch.randn(5, 2), torch.randn(5, 3), torch.randn(5, 1))

    def packed():
        module, batch = bilinear()
        return module, pack(*batch), mse_loss

    torch.manual_seed(0)
    module, (first, second, _) = bilinear()
    workload = train(packed)
    torch.testing.assert_close(workload.output(), module(first, second).detach())
    assert stepped(workload, 3).warnings() == []


def test_transformers_model_with_its_own_loss_and_sophia():
    def language_model():
        module = causal_lm(model_type="gpt2", n_layer=1, n_head=1, n_embd=8, vocab_size=11)
        tokens = torch.randint(11, (4, 5))
        return module, {"input_ids": tokens, "labels": tokens}, lambda output: output.loss

    workload = train(language_model, rule=optimizer("sophia_g"), accumulate=2)
    assert workload.output().shape == (4, 5, 11)
    assert stepped(workload, 1).optimizer.param_groups[0]["labels"] == 4 * 5


def test_sophia_samples_along_the_classes_of_a_segmenter():
    def segmenter():
        batch = torch.randn(2, 1, 4, 5), torch.randint(3, (2, 4, 5))
        return nn.Conv2d(1, 3, 1), batch, cross_entropy

    workload = stepped(train(segmenter, rule=optimizer("sophia_g")), 1)
    assert workload.optimizer.param_groups[0]["labels"] == 2 * 4 * 5


def test_sophia_is_skipped_without_class_labels():
    with pytest.raises(Skip, match="class labels"):
        train(lambda: (*predictor(), torch.mean), rule=optimizer("sophia_g"))


def test_module_that_returns_its_loss_is_compared_by_that_loss():
    class Energy(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).square().mean()

    def energy():
        return Energy(4, 2), torch.randn(5, 4), lambda loss: loss

    torch.manual_seed(0)
    module, inputs, _ = energy()
    torch.testing.assert_close(train(energy, accumulate=2).output(), module(inputs).detach())


def test_frozen_parts_stay_frozen():
    def fine_tune():
        module, batch, loss = classifier()
        module[0].requires_grad_(False).eval()
        return module, batch, loss

    workload = train(fine_tune)
    before = weights_of(workload.model[0])
    assert stepped(workload, 2).facts()["state_mib"] * 2**20 == 4 * (2 * (8 * 3 + 3) + 2)
    assert torch.equal(weights_of(workload.model[0]), before)
    assert [layer.training for layer in workload.model] == [False, True, True]


X, Y = torch.ones(2, 4), torch.ones(2, 1)


@pytest.mark.parametrize(
    ("make", "function", "message"),
    [
        (train, nn.Linear(4, 1), "not a Linear.*wrap the lines in a function"),
        (train, lambda **keys: None, r"takes \*\*keys"),
        (train, lambda size: None, "missing a required.*'size'"),
        (train, predictor, r"returned \(Sequential, Tensor\)\. Return \(module, batch, loss\)"),
        (infer, classifier, r"Return \(module, batch\)"),
        (infer, lambda: (nn.Linear(4, 1), (X, Y)), "A target belongs only in a training batch"),
        (infer, lambda: (nn.Linear(4, 1), X.numpy()), "holds no tensor"),
        (infer, lambda: (nn.LazyLinear(1), X), "lazy layers"),
        (train, lambda: (nn.Linear(4, 1), (X, Y), nn.MSELoss), "must be a function"),
        (train, lambda: (nn.Linear(4, 1), (X, Y), torch.ones(())), "not a Tensor"),
        (train, lambda: (nn.Linear(4, 1), X, nn.MSELoss()), r"called as loss\(output\)"),
        (train, lambda: (nn.Linear(4, 1), (X, Y), nn.Bilinear(1, 1, 1)), "loss has parameters"),
        (train, lambda: (nn.ReLU(), X, torch.mean), "nothing to train"),
    ],
)
def test_mistakes_are_explained(make, function, message):
    with pytest.raises(UserError, match=message):
        make(function)
