"""`save_pretrained` with every bit, for transformers, PEFT, diffusers and sentence-transformers."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from halfstep.integrations.full_precision import weight_reader
from halfstep.integrations.saving.replacing import replacing_files
from halfstep.integrations.saving.widening import Reader, holding_copies, reshard
from halfstep.integrations.wrappers import plain_model
from halfstep.ops.tensors.sharding import is_sharded


def save_pretrained(
    model: Any, optimizer: Any, folder: str | os.PathLike[str], averaged: bool = False, **options: Any
) -> None:
    """Does what `model.save_pretrained(folder, **options)` does, but in fp32, low bits included.

    `model` is one of transformers, PEFT, diffusers or sentence-transformers, or a diffusers pipeline. `optimizer` may
    be a list of several, and `averaged` writes their moving averages. Only the first rank writes. Under FSDP2 every
    rank must call this. A kill at any moment leaves the folder with its earlier model or the new one.
    """
    if is_pipeline := not isinstance(model, nn.Module) and hasattr(model, "components"):
        modules: Any = nn.ModuleList(part for part in model.components.values() if isinstance(part, nn.Module))
    else:
        modules = model = plain_model(model)
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"This {type(model).__name__} has no save_pretrained. Save its full_precision_state_dict.")
    reshard(modules)
    read = weight_reader(modules, optimizer, averaged)
    writes = options.pop("is_main_process", not (dist.is_available() and dist.is_initialized() and dist.get_rank()))
    if not is_pipeline and can_stream(model) and options.keys() <= {"max_shard_size"}:
        from halfstep.integrations.saving.transformers_files import stream_model

        save_the_rest = functools.partial(model.save_pretrained, state_dict={})
        stream_model(model, read, Path(folder), writes, save_the_rest, **options)
    else:
        with ready_to_save(modules, read, writes):
            if writes:
                with replacing_files(Path(folder)) as staging:
                    model.save_pretrained(str(staging), **options)
    if any(map(is_sharded, modules.parameters())):
        dist.barrier()


def can_stream(model: Any) -> bool:
    """Whether it is a transformers model whose files are nothing but its state dict."""
    library = sys.modules.get("transformers.modeling_utils")
    return (
        library is not None
        and getattr(model.save_pretrained if hasattr(model, "save_pretrained") else None, "__func__", None)
        is library.PreTrainedModel.save_pretrained
        and not getattr(model, "peft_config", None)
        and getattr(model, "hf_quantizer", None) is None
        and all(isinstance(entry, Tensor) and not entry.is_meta for entry in model.state_dict().values())
    )


def ready_to_save(model: nn.Module, read: Reader, writes: bool) -> AbstractContextManager[None]:
    """On the rank that `writes`, the model then holds whole copies of whatever its library saves."""
    unsaved = set(map(id, beside_adapters(model)))
    # Adapters are small, and stay with the rest of the model: sentence-transformers runs it for its model card.
    return holding_copies(model, read, None if unsaved else "cpu", leave=unsaved, keep=writes)


def beside_adapters(model: nn.Module) -> Iterator[Tensor]:
    """PEFT and transformers save only the adapters, so a copy of the frozen model would be wasted."""
    for module in model.modules():
        libraries = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
        adapters = getattr(module, "peft_config", None)
        if adapters and libraries & {"peft", "transformers"} and hasattr(module, "save_pretrained"):
            # PEFT may save these too, and cannot gather them.
            ends = [getattr(module, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
            needed = {id(p) for end in ends if end is not None for p in end.parameters() if is_sharded(p)}
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if not (tensor.requires_grad or id(tensor) in needed or set(adapters) & set(name.split("."))):
                    yield tensor
