"""An axolotl plugin. The `halfstep` section of the config holds the arguments of `use_halfstep`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from halfstep.integrations.hugging_face import use_halfstep

__all__ = ["HalfstepPlugin"]


class HalfstepArguments(BaseModel):
    halfstep: dict[str, Any] | None = None


class HalfstepPlugin(BasePlugin):
    _trainer: Any = None

    def get_input_args(self) -> str:
        return f"{__name__}.{HalfstepArguments.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        self._trainer = use_halfstep(trainer, **(cfg.halfstep or {}))

    def post_train(self, cfg: Any, model: Any) -> None:
        """axolotl saves the 16-bit weights past the trainer, so they are written again in full."""
        trainer = self._trainer
        # Under FSDP it saves through the trainer, and the others save a model that is no longer the trained one.
        if trainer is None or trainer.is_fsdp_enabled or cfg.relora or cfg.qat or cfg.llmcompressor:
            return
        single, index = (Path(cfg.output_dir) / f"model.safetensors{end}" for end in ("", ".index.json"))
        trainer.save_model(cfg.output_dir, _internal_call=True)
        if trainer.args.should_save and single.exists() and index.exists():
            # At twice the size it may have been split, and from_pretrained would prefer the 16-bit file.
            min(single, index, key=lambda file: file.stat().st_mtime_ns).unlink()
