"""Finding a `_target_`, and calling it as Hydra would."""

import functools
import sys

import hydra.utils
import pytest

from mlbench.core.errors import UserError
from mlbench.core.locate import locate
from mlbench.worker.setup import instantiate


def call(*positional, **keywords):
    return ("called", positional, keywords)


def node(**keys):
    return {"_target_": f"{__name__}.call", **keys}


def comparable(value):
    if isinstance(value, functools.partial):
        return ("partial", value.func, comparable(value.args), comparable(value.keywords))
    if isinstance(value, dict):
        return type(value), {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return value


@pytest.mark.parametrize(
    "config",
    [
        node(a=1, b=None, c=[1, {"d": "text"}]),
        node(_args_=[1, node(a=2)], b=3),
        node(_partial_=True, _args_=[1], inner=node()),
        node(_partial_=False, inner=node(_partial_=True, a=1)),
        node(layers=[node(a=1), [node()]], table={"key": {"deep": node()}}),
        node(_recursive_=False, _args_=[node()], inner=node(a=[node()])),
        node(inner=node(_recursive_=False, kept=node())),
        node(table={"_recursive_": False, "inner": node(kept=node())}),
        node(_convert_="none", a=[1], b={"c": 2}),
        {"_target_": "fractions.Fraction.from_float", "_args_": [0.5]},
    ],
)
def test_it_builds_what_hydra_builds(config):
    expected = hydra.utils.instantiate(config, _convert_="all")
    assert comparable(instantiate(config)) == comparable(expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (node(_partial_="no"), "_partial_ is 'no'"),
        (node(_args_=3), "Give a list"),
        (node(inner={"_target_": "json.absent"}), "has no 'absent'"),
        ({"_target_": "no_such_module.Name"}, "no module 'no_such_module'"),
        ({"_target_": "math.pi"}, "pi is not a class"),
        ({"_target_": "train.py"}, "Give module.Name"),
    ],
)
def test_a_wrong_node_is_bad_input(config, message):
    with pytest.raises(UserError, match=message):
        instantiate(config)


def test_a_target_may_lie_in_folders_without_an_init_file(tmp_path, monkeypatch):
    (tmp_path / "outer_folder/inner").mkdir(parents=True)
    (tmp_path / "outer_folder/inner/rules.py").write_text("class Rule: pass")
    (tmp_path / "outer_folder/broken.py").write_text("import no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert locate("outer_folder.inner.rules.Rule", "key").__name__ == "Rule"
        with pytest.raises(ModuleNotFoundError):  # the module's own fault, with its traceback
            locate("outer_folder.broken.Rule", "key")
    finally:
        for name in [name for name in sys.modules if name.startswith("outer_folder")]:
            del sys.modules[name]
