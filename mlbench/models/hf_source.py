"""A model's config and weights: in a directory, in the hub's cache or on the hub."""

import functools
import itertools
import shlex
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
import transformers
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from mlbench.core.errors import UserError
from mlbench.data.files import read_json, why_unusable

CONFIG = "config.json"
HUB_TIMEOUT_S = 15

_LOG_IN = "A gated or private model needs `hf auth login`, and its terms accepted on the hub."
SAFETENSORS = "model.safetensors"
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    SAFETENSORS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PICKLE_START = b"\x80"  # torch.save wrote a bare pickle before it wrote zip files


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
        if name.endswith(".json"):
            raise UserError(f"There is no file or directory {name!r}. Check model.name.")
        advice = f"Check model.name, model.revision, model.subfolder and the network. {_LOG_IN}"
        cached = from_hub(name, PurePosixPath(folder, CONFIG).as_posix(), revision, advice)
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
    if not path.exists():
        raise UserError(f"There is no {path}. Point model.name at a model's {CONFIG}.")
    values = read_json(path, object_hook=_special_float)
    if "model_type" not in values:
        raise UserError(f"{path} has no model_type. Point model.name at a model's {CONFIG}.")
    return values


def from_hub(name: str, file: str, revision: str | None, advice: str) -> Path:
    """The file in the hub's cache, downloaded if it is not there yet."""
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        _ask_once(name, revision, file)
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the transport's errors differ between hub versions
        raise UserError(
            f"There is no file or directory {name!r}, its {file} is not cached, and the Hugging "
            f"Face hub did not give it: {one_line(error)}\n{advice}"
        ) from error


def one_line(error: Exception) -> str:
    """A library's own message, to be passed on."""
    return " ".join(str(error).split())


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


def _ask_once(name: str, revision: str | None, file: str) -> None:
    """One request with no retries: without a network, a download would back off for long."""
    hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=HUB_TIMEOUT_S)


def check_weights(source: Source) -> None:
    """Refuse weights that are damaged or out of reach. No tensor is read or downloaded."""
    files = _weight_files(source)
    for path in files:
        if path.exists() or not source.commit:
            _check_file(source, path)
    if source.commit and not (files and all(path.exists() for path in files)):
        _require_access(source)


def load_pretrained(
    model_class: Any, name: str, location: str, **options: Any
) -> tuple[Any, list[str]]:
    """The model in its stored dtype, and the tensors that transformers left random in silence."""
    load = functools.partial(
        model_class.from_pretrained,
        location,
        dtype="auto",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    transformers.logging.disable_progress_bar()
    try:
        try:
            model, report = load(local_files_only=True)  # only the first worker asks the hub
        except OSError:
            model, report = load()
    except (OSError, SafetensorError, RecursionError) as error:
        raise UserError(
            f"Cannot load the weights of {name}: {one_line(error)}\n"
            "Fetch them again, or use model.pretrained=false, which needs only the config."
        ) from error
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()  # off the file's mapping, so that memory is counted
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _require_access(source: Source) -> None:
    """Before a download: with no network or no access, transformers says there are no weights."""
    try:
        _ask_once(
            source.name, source.commit, PurePosixPath(source.subfolder, SAFETENSORS).as_posix()
        )
    except errors.EntryNotFoundError:
        pass  # the weights may be in another file, and the download will tell
    except Exception as error:  # the transport's errors differ between hub versions
        raise UserError(
            f"The weights of {source.name} are not cached, and the Hugging Face hub did not give "
            f"them: {one_line(error)}\n{_LOG_IN} model.pretrained=false needs only the config."
        ) from error


def _weight_files(source: Source) -> list[Path]:
    """The one file, or the shards that an index lists. Empty if the folder has neither."""
    folder = source.config_file.parent
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        return []
    if path.suffix != ".json":
        return [path]
    _require_usable(path)
    try:
        shards = set(read_json(path)["weight_map"].values())
        return sorted(folder / shard for shard in shards)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(source, path, "it does not list the shards") from None


def _check_file(source: Source, path: Path) -> None:
    _require_usable(path)
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt"):  # it compares the header with the file's length
                return
        except SafetensorError as error:
            raise _damaged(source, path, str(error)) from None
    with path.open("rb") as file:
        if file.read(1) != _PICKLE_START and not zipfile.is_zipfile(file):
            raise _damaged(source, path, "it is not a whole zip file")


def _require_usable(path: Path) -> None:
    if problem := why_unusable(path):
        raise UserError(f"{problem}, or use model.pretrained=false.")


def _damaged(source: Source, path: Path, cause: str) -> UserError:
    fix = "Copy or download it again"
    if source.commit:
        file = PurePosixPath(source.subfolder, path.name).as_posix()
        words = ["hf", "download", source.name, file, "--revision", source.commit]
        fix = f"Run `{shlex.join(words)} --force-download`"
    return UserError(
        f"{path} is truncated or damaged ({cause}). {fix}, or use model.pretrained=false."
    )
