"""The survey's hand counts, without its processes."""

import importlib

import pytest
import torch
from places import ROOT

from mlbench.worker.flops import count_flops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
pytest.importorskip("transformers")
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "scripts")
    survey = importlib.import_module("survey")


@pytest.mark.parametrize("name", survey.MODELS)
def test_a_models_flops_are_its_hand_count(name):
    model = survey.MODELS[name]()
    module, batch = model.module, model.batch

    def forward():
        return module(**batch) if isinstance(batch, dict) else module(batch)

    if model.loss:
        counted = count_flops(lambda: model.loss(forward()).backward())
        assert counted.flops == pytest.approx(model.flops(True), rel=survey.FLOPS_TOLERANCE)
    module.eval()
    counted = count_flops(torch.no_grad()(forward))
    assert counted.flops == pytest.approx(model.flops(False), rel=survey.FLOPS_TOLERANCE)


def test_the_survey_names_each_wrong_or_missing_figure():
    true = {"params": 10, "samples": 4, "flops": 1000, "peak_mib": 20}
    assert survey.faults(true | {"status": "ok", "peak_mib": 19}, true) == []
    row = {"status": "ok", "params": 11, "samples": 4, "flops_reason": "fused", "peak_mib": 10}
    assert survey.faults(row, true) == [
        "params is 11, not 10",
        "flops is empty (fused)",
        "peak_mib is 10, not 20",
    ]
    assert survey.faults({"status": "error", "reason": "why"}, true) == ["error: why"]
