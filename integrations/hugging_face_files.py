"""Carries the weights' low bits through the files that Hugging Face's Trainer writes and reads."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from halfstep.integrations.full_precision import full_precision_state_dict, load_full_precision
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.tensors.sharding import is_sharded


class FullPrecisionFiles(Trainer):
    """A checkpoint holds the 16-bit weights, with their low bits in the optimizer's file. Any other copy is fp32."""

    model: nn.Module
    _saves_full_precision = True
    _beside_optimizer = False
    _full_weights: dict[str, Any] | None = None

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        self._beside_optimizer = not self.args.save_only_model
        try:
            super()._save_checkpoint(*arguments, **keywords)
        finally:
            self._beside_optimizer = False

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        params = list(self.model.parameters())
        takes_part = self.args.should_save or any(map(is_sharded, params))
        has_16_bits = any(param.dtype in (torch.bfloat16, torch.float16) for param in params if param.requires_grad)
        if self._saves_full_precision and not self._beside_optimizer and takes_part and has_16_bits:
            self._full_weights = full_precision_state_dict(
                self.model, self.optimizer, device="cpu", gather=True, trainable_only=_has_adapters(self.model)
            )
        try:
            super().save_model(*arguments, **keywords)
        finally:
            self._full_weights = None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self._full_weights is None:
            return super()._save(output_dir, state_dict)
        others = (state_dict or plain_model(self.model).state_dict()) if _has_adapters(self.model) else {}
        super()._save(output_dir, {**others, **self._full_weights})
        config = Path(output_dir or self.args.output_dir or ".") / "config.json"
        if self.args.should_save and config.exists() and not _has_adapters(self.model):
            # from_pretrained casts to the dtype that this file names.
            settings = json.loads(config.read_text(encoding="utf-8"), object_hook=_in_fp32)
            config.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with _loading_every_bit(self.model, self.optimizer):
            super()._load_from_checkpoint(*arguments, **keywords)

    def _load_best_model(self) -> None:
        with _loading_every_bit(self.model, self.optimizer):
            super()._load_best_model()
        # Or the best weights would be saved with the low bits of the last ones.
        self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)


@contextmanager
def _loading_every_bit(model: nn.Module, optimizer: Any) -> Iterator[None]:
    """Keeps the low bits of whatever fp32 weights `model.load_state_dict` is given meanwhile."""
    model = plain_model(model)
    narrow = {
        name: param.dtype for name, param in model.named_parameters(remove_duplicate=False) if param.itemsize == 2
    }
    wide: dict[str, Tensor] = {}

    def note(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        wide.update({name: value for name, value in state_dict.items() if name in narrow and value.itemsize > 2})

    with model.register_load_state_dict_pre_hook(note):
        yield
    for name, param in model.named_parameters():
        if narrow.get(name, param.dtype) != param.dtype:  # PEFT widens the adapters that it loads
            param.data = param.data.to(narrow[name])
    if wide:
        load_full_precision(model, optimizer, wide, strict=False)


def _has_adapters(model: nn.Module) -> bool:
    """PEFT saves only the adapters, so a copy of the frozen model would be wasted."""
    return bool(getattr(plain_model(model), "peft_config", None))


def _in_fp32(settings: dict[str, Any]) -> dict[str, Any]:
    return {**settings, "dtype": "float32"} if settings.get("dtype") in ("bfloat16", "float16") else settings
