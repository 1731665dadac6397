"""Builds a checkpoint's transformers model from its weights. It runs none of its code, and downloads nothing."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from halfstep.errors import ConfigError
from halfstep.integrations.saving.export_request import Tensors
from halfstep.integrations.saving.reading import read_json, reading

# Through these, a config can name code or weights on the Hub.
_REMOTE_SETTINGS = ("auto_map", "attn_implementation", "experts_implementation", "use_pretrained_backbone")


def load_stored_model(folder: Path, weights: Tensors) -> Any:
    """In fp32. None if the folder is not that of one of transformers' own classes, or its weights are quantized."""
    config = folder / "config.json"
    if not config.exists() or (folder / "modules.json").exists():
        return None
    import transformers

    with reading(config):
        settings = _checked(read_json(config), len(weights))
        cls = getattr(transformers, (settings.get("architectures") or [""])[0], None)
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if cls is None or not is_model or settings.get("quantization_config"):
            return None
        model_config = cls.config_class.from_dict(settings)
        with torch.device("meta"):
            expected = cls(model_config).num_parameters()
    # from_pretrained would allocate whatever is missing, and fill it with random numbers.
    if expected > 2 * (stored := sum(map(torch.numel, weights.values()))):
        raise ConfigError(f"{config} describes {expected:,} parameters, but the weight files hold {stored:,}.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or a table of many lines comes before our one
    try:
        model, report = cls.from_pretrained(
            None,
            config=model_config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := report["missing_keys"]:
        raise ConfigError(f"{folder} lacks the weight {min(missing)}. Is the copy complete?")
    if misfits := [*(name for name, *_ in report["mismatched_keys"]), *report["unexpected_keys"]]:
        raise ConfigError(f"The weight {min(misfits)} in {folder} does not fit the model that config.json describes.")
    return model


def _checked(settings: dict[str, Any], tensor_count: int) -> dict[str, Any]:
    for key, value in settings.items():
        if key.endswith(("layers", "n_layer")) and isinstance(value, int) and value > max(tensor_count, 1000):
            raise ValueError(f"{key} is more than the number of weights")
    return {
        key: _checked(value, tensor_count) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not any(name in key for name in _REMOTE_SETTINGS)
    }
