"""Causal language models from transformers: by name, by directory, by config file or by sizes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

# The built-in models' code, imported here so that every forked worker finds it loaded.
import transformers.models.gpt2.modeling_gpt2
import transformers.models.qwen3.modeling_qwen3
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from mlbench.core.errors import UserError
from mlbench.models.hf_settings import check_sizes, configured
from mlbench.models.hf_source import Source, check_weights, find, load_pretrained, stored_values


class Origin(NamedTuple):
    source: Source
    trusted: bool  # whether its own Python code may run


_ORIGINS: WeakKeyDictionary[PreTrainedModel, Origin] = WeakKeyDictionary()


def causal_lm(
    name: str | None = None,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    commit: str | None = None,
    **config_values: Any,
) -> PreTrainedModel:
    """A model with random fp32 weights or, if `pretrained`, its own in their stored dtype.

    `config_values` replace those of the named config. Without a name they hold a `model_type`.
    `commit` is what `revision` stood for when the sweep was planned.
    """
    source = _source(name, commit or revision, subfolder)
    config = _causal_lm_config(source, pretrained, trust_remote_code, **config_values)
    if source and pretrained:
        model = _pretrained(source, config, trust_remote_code)
    else:
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
        code = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
        if source and trust_remote_code and code and "--" not in code:  # "--": another repository
            options["code_revision"] = source.commit
        model = AutoModelForCausalLM.from_config(config, **options)
    if source:
        _ORIGINS[model] = Origin(source, trust_remote_code)
    return model


def origin_of(model: PreTrainedModel | Mapping[str, Any]) -> Origin | None:
    """Where a built model, or one that a YAML describes, came from. None if it has no files."""
    if isinstance(model, Mapping):
        revision = model.get("commit") or model.get("revision")
        source = _source(model.get("name"), revision, model.get("subfolder"))
        return Origin(source, model.get("trust_remote_code") is True) if source else None
    if model not in _ORIGINS and model.name_or_path:  # from a builder of the user's
        return Origin(find(model.name_or_path), trusted=False)
    return _ORIGINS.get(model)


def _resolve_commit(model: Mapping[str, Any]) -> str | None:
    """The commit of a hub model, for the worker's preflight. Unusable weights are refused."""
    if "commit" in model:
        raise UserError("model.commit is filled in by mlbench. Choose one with model.revision.")
    source = _source(model.get("name"), model.get("revision"), model.get("subfolder"))
    if source and model.get("pretrained") is True:
        check_weights(source)
    return source.commit if source else None


causal_lm.resolve_commit = _resolve_commit  # type: ignore[attr-defined]


def minimind(**config_values: Any) -> PreTrainedModel:
    """MiniMind's dense model: a Qwen3 whose head size and MLP width follow its width."""
    return AutoModelForCausalLM.from_config(_minimind_config(**config_values), dtype=torch.float32)


def config_of(model: Mapping[str, Any]) -> PreTrainedConfig | None:
    """The config that a model YAML describes, without weights. None if the target is not ours."""
    values = {key: value for key, value in model.items() if not key.startswith("_")}
    if model.get("_target_") == f"{__name__}.causal_lm":
        name, revision, subfolder, commit = (
            values.pop(key, None) for key in ("name", "revision", "subfolder", "commit")
        )
        return _causal_lm_config(_source(name, commit or revision, subfolder), **values)
    if model.get("_target_") == f"{__name__}.minimind":
        return _minimind_config(**values)
    return None


def _pretrained(source: Source, config: PreTrainedConfig, trusted: bool) -> PreTrainedModel:
    check_weights(source)
    options = {"config": config, "trust_remote_code": trusted, **source.hub_options}
    model, unfilled = load_pretrained(AutoModelForCausalLM, source.name, source.location, **options)
    if unfilled:
        raise UserError(
            f"{source.name} has no weights that fit {len(unfilled)} tensors, such as "
            f"{unfilled[0]}. Keep the checkpoint's own sizes, or use model.pretrained=false."
        )
    return model


def _source(name: Any, revision: Any, subfolder: Any) -> Source | None:
    if name is not None:
        return find(str(name), revision, subfolder)
    if revision is not None or subfolder is not None:
        key = "revision" if revision is not None else "subfolder"
        raise UserError(f"model.{key} has no effect without a name. Set model.name.")
    return None


def _minimind_config(**values: Any) -> PreTrainedConfig:
    check_sizes(values)
    width, heads = values["hidden_size"], values["num_attention_heads"]
    if "head_dim" not in values and width % (2 * heads):
        raise UserError(
            f"model.hidden_size={width} does not give {heads} heads of an even size. "
            f"Use a multiple of {2 * heads}."
        )
    fixed = {
        "model_type": "qwen3",
        "head_dim": width // heads,
        "intermediate_size": 64 * math.ceil(width * math.pi / 64),
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    return _causal_lm_config(None, **fixed | values)


def _causal_lm_config(
    source: Source | None,
    /,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    **values: Any,
) -> PreTrainedConfig:
    for key, flag in (("pretrained", pretrained), ("trust_remote_code", trust_remote_code)):
        if not isinstance(flag, bool):
            raise UserError(f"model.{key} is {flag!r}. Give true or false.")
    if source:
        stored = stored_values(source)
    elif "model_type" in values and not pretrained:
        stored = {"model_type": values.pop("model_type")}
    else:
        raise UserError(
            "The model has no name. Give a hub name, a directory or a config file, "
            "as in model.name=openai-community/gpt2."
        )
    config = configured(_config_class(source, stored, trust_remote_code), stored, values)
    if source:
        config.name_or_path = source.location  # where remote code is looked for
    return config


def _config_class(source: Source | None, stored: dict[str, Any], trusted: bool) -> Any:
    name = source.name if source else "The model"
    kind = str(stored.get("model_type"))
    has_code = "AutoModelForCausalLM" in stored.get("auto_map", {})
    if source and has_code and trusted:
        options = source.hub_options
        return type(AutoConfig.from_pretrained(source.location, trust_remote_code=True, **options))
    if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in MODEL_FOR_CAUSAL_LM_MAPPING:
        return CONFIG_MAPPING[kind]
    if has_code:
        raise UserError(
            f"{name} needs to run its own Python code. If you have read and trust that code, "
            "add model.trust_remote_code=true."
        )
    raise UserError(
        f"{name} has model_type {stored.get('model_type')!r}, which is not a causal "
        f"language model in transformers {transformers.__version__}. "
        "Choose another model, or upgrade transformers if it is a new one."
    )
