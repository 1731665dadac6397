"""The Trainer's checkpoints, which hold the 16-bit weights and have their low bits in the optimizer's file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from halfstep.integrations.full_precision import load_full_precision
from halfstep.integrations.hugging_face.parameters import Parameters
from halfstep.integrations.saving.pretrained import can_stream
from halfstep.integrations.saving.trainer_checkpoint import OUTSIDE_FILE, write_parameter_names
from halfstep.integrations.saving.widening import reshard
from halfstep.integrations.streaming import is_streamed
from halfstep.integrations.wrappers import plain_model
from halfstep.optimizers.common.parameters import parameters_of


class CompleteCheckpoints(Trainer):
    model: nn.Module
    optimizer: Any
    lr_scheduler: Any

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        reshard(self.model)
        super()._save_optimizer_and_scheduler(output_dir)
        if not self.args.should_save:
            return
        folder, model = Path(output_dir), plain_model(self.model)
        names, params = Parameters(self, model), parameters_of(self.optimizer.param_groups)
        write_parameter_names(folder, [names.names_of(param) if names.in_model(param) else [] for param in params])
        # The Trainer saves their moments, but not the parameters themselves.
        if outside := {index: param.detach() for index, param in enumerate(params) if not names.in_model(param)}:
            torch.save(outside, folder / OUTSIDE_FILE)
        # Sharded state dicts come without the config that `halfstep-export` needs.
        if self.is_fsdp_enabled and not any(folder.glob("**/*.safetensors")):
            if can_stream(model):
                Trainer._save(self, output_dir, state_dict={})
            elif adapter := getattr(model, "active_peft_config", None):
                adapter.save_pretrained(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and (file := Path(checkpoint, OUTSIDE_FILE)).exists():
            params = dict(enumerate(parameters_of(self.optimizer.param_groups)))
            names = Parameters(self, self.model)
            for index, value in torch.load(file, map_location="cpu", weights_only=True).items():
                # With other groups than the saved ones, loading the optimizer will say so.
                if index in params and params[index].shape == value.shape and not names.in_model(params[index]):
                    params[index].detach().copy_(value)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *arguments: Any, **keywords: Any) -> None:
        with _loading_every_bit(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **keywords)

    def _load_best_model(self) -> None:
        if self.args.save_only_model:
            # The moments and the average are those of the last step, so they start again from the best weights.
            self.optimizer.state.clear()
        with _loading_every_bit(self, self.state.best_model_checkpoint):
            super()._load_best_model()
        # Or the best weights would be saved with the low bits of the last ones.
        self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)


class ResumesOnHost(Trainer):
    """Under DDP the Trainer would load all offloaded state onto each GPU. This goes behind any subclass's own way."""

    model: nn.Module
    optimizer: Any
    lr_scheduler: Any

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        offloads = is_streamed(self.model) or any(group.get("offload") for group in self.optimizer.param_groups)
        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        if offloads and not self.is_fsdp_enabled and files and all(map(Path.is_file, files)):
            # Mapped, so that the ranks share one copy of the file.
            self.optimizer.load_state_dict(torch.load(files[0], map_location="cpu", mmap=True, weights_only=True))
            self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


@contextmanager
def _loading_every_bit(trainer: Any, checkpoint: str | None) -> Iterator[None]:
    """Keeps the low bits of whatever fp32 weights `model.load_state_dict` is given meanwhile."""
    model = plain_model(trainer.model)
    reshard(model)
    narrow = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.itemsize == 2}
    dtypes = {name: param.dtype for name, param in narrow.items()}
    given: dict[str, torch.dtype] = {}
    wide: dict[str, Tensor] = {}

    def note(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        given.update({name: value.dtype for name, value in state_dict.items() if isinstance(value, Tensor)})
        wide.update({name: value for name, value in state_dict.items() if name in narrow and value.itemsize > 2})

    with model.register_load_state_dict_pre_hook(note):
        yield
        if not trainer.is_fsdp_enabled and can_stream(model):
            _load_renamed(model, checkpoint, dict(given))
    _narrow_again(model, narrow, dtypes)
    if wide:
        load_full_precision(model, trainer.optimizer, wide, strict=False)


def _narrow_again(model: nn.Module, params: dict[str, nn.Parameter], dtypes: dict[str, torch.dtype]) -> None:
    """PEFT widens the adapters that it loads, in place or as new parameters, which the optimizer would not train."""
    for name, loaded in list(model.named_parameters(remove_duplicate=False)):
        if name in params and loaded.dtype != dtypes[name]:
            params[name].data = loaded.data.to(dtypes[name])
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, params[name])


def _load_renamed(model: Any, checkpoint: str | None, given: dict[str, torch.dtype]) -> None:
    """transformers renames some weights as it saves, such as experts. The Trainer would go on without them."""
    entries = model.state_dict(keep_vars=True)
    loaded = {id(entry) for name, entry in entries.items() if name in given}
    missing = [name for name, entry in entries.items() if id(entry) not in loaded]
    unknown = [dtype for name, dtype in given.items() if name not in entries and dtype.is_floating_point]
    if missing and unknown:
        dtype = max(unknown, key=lambda dtype: dtype.itemsize)
        saved, report = type(model).from_pretrained(checkpoint, dtype=dtype, output_loading_info=True)
        found = {name: value for name, value in saved.state_dict().items() if name not in report["missing_keys"]}
        model.load_state_dict({name: found[name] for name in missing if name in found}, strict=False)
