"""Lays the user's settings over a stored config. transformers would keep a typo in silence."""

import copy
import dataclasses
import difflib
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from mlbench.core.errors import UserError
from mlbench.models.hf_source import one_line

_SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
# Their pattern is cut or repeated to fit another number of layers.
_LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


def configured(
    config_class: Any, stored: dict[str, Any], values: Mapping[str, Any]
) -> PreTrainedConfig:
    config = _build(config_class, _overlay(config_class, stored, values, "model"))
    text = config.get_text_config(decoder=True)
    _check_heads(text)
    layers = values.get("num_hidden_layers")
    if layers and getattr(text, "decoder_layers", layers) != layers:
        raise UserError(
            f"In a {config.model_type} model, num_hidden_layers counts the encoder's layers, and "
            f"only the decoder runs. Use +model.decoder_layers={layers}."
        )
    return config


def check_sizes(values: Mapping[str, Any], path: str = "model") -> None:
    for key in _SIZES:
        if key in values and (type(values[key]) is not int or values[key] < 1):
            raise UserError(f"{path}.{key} is {values[key]!r}. Give a whole number from 1.")


def _build(config_class: Any, values: dict[str, Any]) -> PreTrainedConfig:
    try:
        return config_class(**copy.deepcopy(values))  # some classes edit a nested dict
    except Exception as error:  # the hub's validation errors share no narrower base
        raise UserError(f"The model's config is not valid: {one_line(error)}") from error


def _overlay(
    config_class: Any, stored: dict[str, Any], values: Mapping[str, Any], path: str
) -> dict[str, Any]:
    """`path` is this config's place in an override, such as `model.text_config`."""
    check_sizes(values, path)
    parts, text_key = _parts(config_class, stored) if values else ({}, None)
    own = _settings(config_class)
    of_text = _settings(type(parts[text_key])) if text_key else set()
    merged = dict(stored)
    nested: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if key in ("dtype", "torch_dtype"):
            raise UserError(f"{path}.{key} has no effect. Choose the dtype with precision=.")
        if key in parts:
            if not isinstance(value, Mapping):
                raise UserError(
                    f"{path}.{key} is {value!r}, but it holds settings. Set one of them, as in "
                    f"+{path}.{key}.SETTING=VALUE."
                )
            nested[key] = dict(value)
        elif key in own:
            key = config_class.attribute_map.get(key, key)
            if isinstance(value, Mapping) and isinstance(merged.get(key), dict):
                value = {**merged[key], **value}
            merged[key] = value
        elif key not in of_text:
            close = difflib.get_close_matches(str(key), own | of_text, n=1)
            fix = f"Did you mean {path}.{close[0]}?" if close else f"Remove {path}.{key}."
            raise UserError(f"A {config_class.model_type} model has no setting {key!r}. {fix}")
    if text_key:
        # Also those that the outer config has too, since the language model reads only its own.
        for key in (values.keys() & of_text) - parts.keys():
            if nested.setdefault(text_key, {}).setdefault(key, values[key]) != values[key]:
                raise UserError(
                    f"{path}.{key} and {path}.{text_key}.{key} are one setting. Remove one of them."
                )
    for key, changes in nested.items():
        before = stored.get(key) or parts[key].to_dict()
        merged[key] = _overlay(type(parts[key]), before, changes, f"{path}.{key}")
    if "num_hidden_layers" in values:
        for key in _LISTS_BY_LAYER:
            if key not in values and stored.get(key):
                pattern = itertools.cycle(stored[key])
                merged[key] = list(itertools.islice(pattern, values["num_hidden_layers"]))
    return merged


def _parts(
    config_class: Any, stored: dict[str, Any]
) -> tuple[dict[str, PreTrainedConfig], str | None]:
    """The configs nested in this one, by key, and the key of the language model's."""
    if not config_class.sub_configs:
        return {}, None
    config = _build(config_class, stored)  # a part's class can depend on the stored values
    parts = {key: part for key, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    text = config.get_text_config(decoder=True)
    return parts, next((key for key, part in parts.items() if part is text), None)


def _settings(config_class: Any) -> set[str]:
    fields = {field.name for field in dataclasses.fields(config_class)}
    return fields | {*inspect.signature(config_class).parameters, *config_class.attribute_map}


def _check_heads(config: PreTrainedConfig) -> None:
    """Sizes that transformers accepts in a config, and fails on in the model."""
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None)
    if not isinstance(heads, int):
        return
    if isinstance(shared, int) and shared > 0 and heads % shared:
        raise UserError(
            f"{heads} attention heads cannot share {shared} key/value heads. "
            "Make model.num_attention_heads a multiple of model.num_key_value_heads."
        )
    if config.model_type == "gpt2" and config.hidden_size % heads:
        raise UserError(
            f"model.hidden_size={config.hidden_size} does not divide into {heads} heads. "
            f"Use a multiple of {heads}."
        )
