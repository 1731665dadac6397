"""Has the Trainer's `save_model` write every bit, or the average, whatever a subclass adds to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from halfstep.integrations.casting import is_plain_float
from halfstep.integrations.full_precision import weight_reader
from halfstep.integrations.hugging_face.setup import Setup
from halfstep.integrations.saving.pretrained import beside_adapters, can_stream, ready_to_save
from halfstep.integrations.saving.replacing import replacing_files
from halfstep.integrations.saving.transformers_files import stream_model
from halfstep.integrations.saving.widening import Reader, reshard
from halfstep.integrations.temporary import temporarily
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.tensors.sharding import is_sharded


class FullPrecisionFiles(Trainer):
    """Beside the optimizer's file, which has the low bits, the weights stay in 16 bits. Any other copy is fp32."""

    model: nn.Module
    halfstep_setup: Setup
    halfstep_beside_optimizer = False
    halfstep_exporting = False
    halfstep_streamed: Reader | None = None

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        reshard(self.model)
        with temporarily(self, "halfstep_beside_optimizer", not self.args.save_only_model):
            super()._save_checkpoint(*arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        # With push_to_hub, it calls itself.
        is_export = not (self.halfstep_beside_optimizer or self.halfstep_exporting)
        with _exporting(self) if is_export else nullcontext():
            super().save_model(*arguments, **keywords)

    def _save(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        folder = Path(output_dir or self.args.output_dir or ".")
        if self.halfstep_streamed is not None:
            stream_model(
                plain_model(self.model),
                self.halfstep_streamed,
                folder,
                self.args.should_save,
                functools.partial(super()._save, state_dict={}),
                widens=self.halfstep_setup.save_full_precision,
            )
        elif not self.halfstep_exporting:
            super()._save(output_dir, *arguments, **keywords)
        elif self.args.should_save:  # the other ranks would write 16 bits over the file
            with replacing_files(folder) as staging:
                super()._save(str(staging), *arguments, **keywords)


@contextmanager
def _exporting(trainer: Any) -> Iterator[None]:
    """Inside, the trainer's own `save_model` writes every bit of the whole model, and only on the rank that saves."""
    setup, model = trainer.halfstep_setup, plain_model(trainer.model)
    reshard(model)
    unsaved = set(map(id, beside_adapters(model)))
    saved = [param for param in model.parameters() if id(param) not in unsaved]
    averaged, sharded = setup.averaged and trainer.optimizer is not None, any(map(is_sharded, saved))
    widens = setup.save_full_precision and any(is_plain_float(param) and param.itemsize == 2 for param in saved)
    with ExitStack() as stack:
        stack.enter_context(temporarily(trainer, "halfstep_exporting", True))
        converts = widens or averaged or sharded
        if converts:
            # Or the Trainer would gather a second copy, or with sharded state dicts write nothing.
            stack.enter_context(temporarily(trainer, "is_fsdp_enabled", False))
        if converts and (trainer.args.should_save or sharded):
            read = _as_trained(weight_reader(model, trainer.optimizer, averaged), trainer.optimizer)
            if not setup.save_full_precision:
                read = functools.partial(_rounded, read) if averaged else Tensor.detach
            if can_stream(model) and not setup.overrides("save_model", "_save"):
                stack.enter_context(temporarily(trainer, "halfstep_streamed", read))
            else:
                stack.enter_context(ready_to_save(model, read, trainer.args.should_save))
        yield


def _as_trained(read: Reader, optimizer: Any) -> Reader:
    """Leaves out the low bits of the weights that were not trained. The others have learnt to work without them."""
    trained = {id(param) for param, entry in optimizer.state.items() if entry} if optimizer else ()
    if not trained:
        return read

    def read_as_trained(entry: Tensor) -> Tensor:
        is_untrained = id(entry) not in trained and is_plain_float(entry) and entry.itemsize == 2
        return entry.detach().float() if is_untrained else read(entry)

    return read_as_trained


def _rounded(read: Reader, entry: Tensor) -> Tensor:
    return read(entry).to(entry.dtype)
