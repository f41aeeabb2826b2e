import shlex
import sys
from importlib import metadata

import pytest
import yaml
from places import FIXTURES

from mlbench.core.errors import UserError
from mlbench.core.locate import locate
from mlbench.core.releases import require

CONF = FIXTURES.parents[1] / "conf"


@pytest.fixture
def installed(monkeypatch):
    versions, real = {}, metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or real(name))
    return versions


@pytest.mark.parametrize("version", ["2.9.0", "2.13.0+cpu", "2.9.0.dev20250801", "3.0"])
def test_only_a_later_release_than_the_installed_one_is_asked_for(installed, version):
    installed["torch"] = version
    require("Muon", "torch", (2, 9))
    with pytest.raises(UserError, match=r"Muon needs torch 3\.1 or later"):
        require("Muon", "torch", (3, 1))


def test_the_command_can_be_pasted():
    with pytest.raises(UserError, match="this environment has none") as refusal:
        require("This", "absent-package", (1, 2))
    command = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "absent-package>=1.2"]


@pytest.mark.parametrize("path", sorted(CONF.glob("workload/*.yaml")), ids=lambda path: path.stem)
def test_only_a_users_own_code_runs_with_an_old_transformers(installed, path):
    installed["transformers"] = "4.46.3"
    target = yaml.safe_load(path.read_text())["workload"]["_target_"]
    if path.stem in ("custom", "script"):
        assert callable(locate("torch.nn.Linear" if target == "???" else target, "key"))
        return
    with pytest.raises(UserError, match=r"has 4\.46\.3\. Run: .*'transformers>=5\.17'"):
        locate(target, "workload._target_")


def test_muon_needs_a_newer_torch_and_sophia_does_not(installed):
    installed["torch"] = "2.6.0"
    assert locate("mlbench.optim.sophia.SophiaG", "key").__name__ == "SophiaG"
    with pytest.raises(UserError, match=r"'torch>=2\.9'"):
        locate("mlbench.optim.muon.MuonWithAdamW", "key")
