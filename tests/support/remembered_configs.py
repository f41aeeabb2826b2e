"""Has Hydra do each piece of its work once for a test process, and not once for each test.

Every caller gets a copy of its own. The tests that start a new process compose as a user's does.
"""

import functools
import io
import os
import pickle
import re

import hydra
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf

from mlbench.plan.config_tree import CONF, ConfigTree

# Overrides that make a config depend on other files or on the environment.
_REACHES_OUT = re.compile(r"searchpath|env_copy|\$\{")
_pickles = {}


def _once(key, make):
    if key not in _pickles:
        _pickles[key] = pickle.dumps(make())
    return pickle.loads(_pickles[key])


def _reads_only_our_files(loader, overrides):
    folders = [s.path for s in loader.get_sources() if s.provider not in ("hydra", "schema")]
    return folders == [str(CONF)] and not any(map(_REACHES_OUT.search, overrides))


def _load(real, file):
    if not isinstance(file, io.TextIOBase):
        return real(file)
    text = file.read()
    file.seek(0)
    return _once(text, lambda: real(file))


def _compose(real, config_name=None, overrides=(), return_hydra_config=False):
    def compose():
        return real(config_name, list(overrides), return_hydra_config)

    if not _reads_only_our_files(GlobalHydra.instance().config_loader(), overrides):
        return compose()
    job = JobRuntime().get("name"), str(version.getbase())
    config = _once(("compose", config_name, *overrides, return_hydra_config, job), compose)
    if return_hydra_config:
        config.hydra.runtime.cwd = os.getcwd()
    return config


def _files_used(real, tree, groups):
    if not _reads_only_our_files(tree.loader, groups):
        return real(tree, groups)
    return _once(("files", tree.name, *groups), lambda: real(tree, groups))


def install():
    OmegaConf.load = staticmethod(functools.partial(_load, OmegaConf.load))
    hydra.compose = functools.partial(_compose, hydra.compose)
    files_used = ConfigTree.files_used
    ConfigTree.files_used = lambda tree, groups: _files_used(files_used, tree, groups)
