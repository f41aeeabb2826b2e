"""Lets a script that logs to a tracker or pushes to the hub run with the network off.

Each is switched off as it is imported, so that the script's calls work and record nothing.
"""

import os
from functools import partial
from types import ModuleType
from typing import Any

from mlbench.agent.patching import Patch, Patcher, Wrapper
from mlbench.core.command import Orders
from mlbench.core.config import select

# By module. None removes a variable that names a remote run or store.
_SWITCHES: dict[str, dict[str, str | None]] = {
    "wandb": {"WANDB_MODE": "disabled"},
    "swanlab": {"SWANLAB_MODE": "disabled"},
    "neptune": {"NEPTUNE_MODE": "debug"},
    "comet_ml": {"COMET_AUTO_LOG_DISABLE": "1", "COMET_START_ONLINE": "0"},
    "clearml": {"CLEARML_OFFLINE_MODE": "1"},
    "mlflow": {
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_RUN_ID": None,
        "MLFLOW_EXPERIMENT_ID": None,
    },
}
_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder")


def turn_off(patcher: Patcher, orders: Orders, folder: str) -> None:
    switches = dict(_SWITCHES)
    if orders.guard != "none" and not select(orders.config, "workload.network"):
        switches["huggingface_hub"] = {
            "HF_HUB_OFFLINE": "1"
        }  # or it tries for long before its cache
    for module, variables in switches.items():
        patcher.before_import(module, partial(_set, variables))
    patcher.on_import("huggingface_hub.hf_api", partial(_skip_pushes, patcher))

    def wrapping(path: str, wrapper: Wrapper) -> Patch:
        def patch(module: ModuleType) -> None:
            *owners, name = path.split(".")
            owner = module
            for part in owners:
                owner = getattr(owner, part, None)  # type: ignore[assignment]
            if hasattr(owner, name):  # a user's own module may have a tracker's name
                patcher.wrap(owner, name, wrapper)

        return patch

    def mlflow_store(original: Any, registry: Any, *args: Any, **options: Any) -> Any:
        return original(registry, f"file://{folder}/mlruns")

    # An argument outranks the environment, so the calls that start a run are changed too.
    for module, path, wrapper in [
        ("wandb", "init", _forcing(mode="disabled")),
        ("swanlab", "init", _forcing(mode="disabled")),
        ("neptune", "Run.__init__", _forcing(mode="debug")),
        ("neptune_scale", "Run.__init__", _forcing(mode="disabled")),
        ("comet_ml", "start", _forcing(online=False)),
        # It would read the model card of a repository that was never made.
        ("transformers.utils.hub", "PushToHubMixin.push_to_hub", _skip),
        (
            "mlflow.tracking._tracking_service.registry",
            "TrackingStoreRegistry.get_store",
            mlflow_store,
        ),
        (
            "mlflow.tracking._model_registry.registry",
            "ModelRegistryStoreRegistry.get_store",
            mlflow_store,
        ),
    ]:
        patcher.on_import(module, wrapping(path, wrapper))


def _forcing(**forced: Any) -> Wrapper:
    def wrapper(original: Any, *args: Any, **options: Any) -> Any:
        return original(*args, **options | forced)

    return wrapper


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _skip_pushes(patcher: Patcher, hub: ModuleType) -> None:
    def create_repo(original: Any, api: Any, repo_id: str, **options: Any) -> Any:
        full_name = repo_id if "/" in repo_id else f"mlbench/{repo_id}"
        return hub.RepoUrl(f"{api.endpoint}/{full_name}", endpoint=api.endpoint)

    def commit(original: Any, api: Any, *args: Any, **options: Any) -> Any:
        made = hub.CommitInfo(
            commit_url=f"{hub.constants.ENDPOINT}/mlbench/not-pushed/commit/0",
            commit_message="mlbench turned this push off",
            commit_description="",
            oid="0",
        )
        if not options.get("run_as_future"):
            return made
        from concurrent.futures import Future

        future: Future[Any] = Future()
        future.set_result(made)
        return future

    wrappers: dict[str, Wrapper] = dict.fromkeys(_COMMITS, commit)
    wrappers |= {"create_repo": create_repo, "create_branch": _skip, "upload_large_folder": _skip}
    for name in filter(partial(hasattr, hub.HfApi), wrappers):
        patcher.wrap(hub.HfApi, name, wrappers[name])
        setattr(hub, name, getattr(hub.api, name))  # it was bound as the module was imported


def _skip(*args: Any, **options: Any) -> None:
    return None
