"""Where a model's name leads: a directory, a config file, the hub's cache or the hub."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from mlbench.core.errors import UserError
from mlbench.data.shallow_json import parse_json
from mlbench.data.unusable_files import why_unusable

CONFIG = "config.json"
HUB_TIMEOUT_S = 15

_GET_ACCESS = (
    "Accept the model's terms on the Hugging Face hub, then run `hf auth login` with a token that "
    "may read gated repositories."
)


@dataclass(frozen=True)
class Source:
    """One model's files. For a hub name, `config_file` lies in the cache."""

    name: str
    config_file: Path
    commit: str | None = None  # None for a model on this computer
    subfolder: str = ""  # in the hub's repository

    @property
    def location(self) -> str:
        """The directory or hub name that holds the weights and the code."""
        return self.name if self.commit else str(self.config_file.parent)

    @property
    def hub_options(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside the location."""
        return {"revision": self.commit, "subfolder": self.subfolder} if self.commit else {}


def find(name: str, revision: Any = None, subfolder: Any = None) -> Source:
    """The hub is asked only for a config that is not cached."""
    folder = _subfolder(subfolder)
    if revision is not None and not (isinstance(revision, str) and revision):
        # As a number, the tag 1.10 or the commit 0123456 has already lost a digit.
        raise UserError(
            f"model.revision is {revision!r}. Give a branch, a tag or a commit as text, in quotes "
            "if it looks like a number: \"model.revision='1.0'\"."
        )
    path = Path(name).expanduser()
    if not path.exists():
        cached = _from_hub(name, revision, PurePosixPath(folder, CONFIG).as_posix())
        snapshot = cached.parents[len(PurePosixPath(folder).parts)]
        return Source(name, cached, snapshot.name, folder)
    if revision is not None:
        raise UserError(
            f"model.revision has no effect, since {name} is on this computer. Remove it, or give "
            "a hub name."
        )
    if path.is_dir():
        return Source(name, path / folder / CONFIG)
    if folder:
        raise UserError(f"model.subfolder has no effect, since {name} is a file. Remove it.")
    return Source(name, path)


def locate(name: str) -> str:
    """The directory or hub name that holds the model's weights and code."""
    path = Path(name).expanduser()
    if path.exists():
        return str(path if path.is_dir() else path.parent)
    return name


def read_config(name: str) -> dict[str, Any]:
    return stored_values(find(name))


def stored_values(source: Source) -> dict[str, Any]:
    """The values in the model's config file."""
    path = source.config_file
    try:
        values = parse_json(path.read_bytes(), object_hook=_special_float)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Point model.name at a model's {CONFIG}."
        ) from error
    except ValueError as error:
        problem = (
            why_unusable(path) or f"{path} is not valid JSON: {error}. Fix it, or name another"
        )
        raise UserError(f"{problem}.") from error
    if not isinstance(values, dict) or "model_type" not in values:
        raise UserError(f"{path} has no model_type. Point model.name at a model's {CONFIG}.")
    return values


def require_access(source: Source, file: str) -> None:
    """Before a download: with no network or no access, transformers says there are no weights."""
    name = source.name
    try:
        _ask_once(name, source.commit, PurePosixPath(source.subfolder, file).as_posix())
    except errors.HfHubHTTPError as error:
        if _is_gated(error):
            raise UserError(
                f"The weights of {name} are gated. {_GET_ACCESS} "
                "model.pretrained=false needs only the config."
            ) from error
        # Otherwise the weights may be in another file, and the download will tell.
    except Exception as error:  # the transport's errors differ between hub versions
        raise UserError(
            f"The weights of {name} are not cached, and {_unreachable(error)}. "
            "Connect once, or use model.pretrained=false."
        ) from error


def too_deep(name: str) -> UserError:
    """For a RecursionError in transformers, which reads the files beside the weights itself."""
    return UserError(
        f"A JSON file of {name} is nested too deeply to read. Fetch the model again, or use "
        "model.pretrained=false, which needs only the config."
    )


def _special_float(value: dict[str, Any]) -> Any:
    # How transformers writes infinity, which JSON lacks.
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _subfolder(value: Any) -> str:
    """In its plain form, and empty for none."""
    path = PurePosixPath("" if value is None else str(value))
    if type(value) not in (str, int, type(None)) or path.is_absolute() or ".." in path.parts:
        raise UserError(
            f"model.subfolder is {value!r}. Give a folder inside the model, such as checkpoint-500."
        )
    return "/".join(path.parts)


def _from_hub(name: str, revision: str | None, file: str) -> Path:
    no_path = f"There is no file or directory {name!r}"
    if name.endswith(".json"):
        raise UserError(f"{no_path}. Check model.name.")
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        _ask_once(name, revision, file)
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except errors.HFValidationError as error:
        raise UserError(f"{no_path}, and it is not a hub name. Check model.name.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"{name} has no branch, tag or commit {revision or 'main'!r}. Check model.revision."
        ) from error
    except errors.HfHubHTTPError as error:
        if _is_gated(error):
            raise UserError(f"{name} is gated. {_GET_ACCESS}") from error
        status = error.response.status_code
        if status in (401, 403, 404):
            keys = ["model.name"]
            keys += ["model.revision"] if revision else []
            keys += ["model.subfolder"] if file != CONFIG else []
            raise UserError(
                f"{no_path}, and the Hugging Face hub offers no {file} under that name (HTTP "
                f"{status}). Check {' and '.join(keys)}, or run `hf auth login` for a private "
                "model."
            ) from error
        raise UserError(f"The hub answered HTTP {status} for {name}. Try again later.") from error
    except Exception as error:  # the transport's errors differ between hub versions
        wanted = f"{name} at {revision}" if revision else name
        raise UserError(
            f"{wanted} is not cached, and {_unreachable(error)}. "
            f"Connect once, or point model.name at a local directory or {CONFIG}."
        ) from error


def _ask_once(name: str, revision: str | None, file: str) -> None:
    """One request with no retries: without a network, a download would back off for long."""
    hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=HUB_TIMEOUT_S)


def _is_gated(error: errors.HfHubHTTPError) -> bool:
    # A token that may not read gated repositories gets a plain 403, whose text says so.
    return isinstance(error, errors.GatedRepoError) or "gated repo" in str(error.server_message)


def _unreachable(error: Exception) -> str:
    cause = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else error
    return f"the Hugging Face hub cannot be reached ({cause})"
