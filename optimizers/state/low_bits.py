"""The bits that a 16-bit weight has no room for. They are the weight's, and an optimizer's state only borrows them."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, NibbleWeight, SplitWeight, WeightFormat
from halfstep.ops.tensors.layout import is_released
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, placed_like, sharded_dims
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state.entry import Entry
from halfstep.torch_compat import version_of

KEYS = (SplitWeight.key, NibbleWeight.key, CopiedWeight.key, KahanWeight.key, "master_weight")  # in any state
ROW_SUMS_KEY, BYTES_KEY = "weight_row_sums", "weight_low_bits"
_ATTRIBUTE = "_halfstep_low_bits"  # not a table of weak references: torch cannot swap a tensor that has one
_EXACT_FORMATS: dict[torch.dtype, WeightFormat] = {
    torch.bfloat16: SplitWeight(torch.bfloat16, torch.int16),
    torch.float16: CopiedWeight(torch.float16, torch.float32),
}
_PIECE = 1 << 20  # elements converted at a time, to bound the temporaries

# FSDP2 puts new parameters in a model, so a cast also files each record under its module and name.
_filed: weakref.WeakKeyDictionary[nn.Module, dict[str, LowBits]] = weakref.WeakKeyDictionary()


class LowBits:
    """One weight's record. The bits are void once someone has overwritten the weight.

    After a cast, sums of the weight's rows tell which were overwritten. Taking those after every step would cost a
    pass, so from then on the weight's version counter tells.
    """

    def __init__(self) -> None:
        self.version: int | None = None
        self._form: WeightFormat | None = None
        self._shape = torch.Size()
        self._held: Tensor | None = None
        self._row_sums: Tensor | None = None
        self._borrowers: list[weakref.ref[Entry]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # a pickled parameter has none, and `torch.load` still accepts it

    @property
    def tensor(self) -> Tensor | None:
        """Looked up, not held, while it is lent: users move state to the host to free the device's memory."""
        lent = (entry.get(self._form.key) for entry in self._entries() if self._form)
        return next((tensor for tensor in lent if isinstance(tensor, Tensor)), self._held)

    @property
    def is_lent(self) -> bool:
        return bool(self._entries())

    def is_lent_to(self, entry: object) -> bool:
        return any(entry is borrower for borrower in self._entries())

    def keep(self, param: Tensor, form: WeightFormat | None, extra: Tensor | None, row_sums: Tensor | None) -> None:
        """Replaces the bits. Whoever had borrowed others loses them, and so comes back for these."""
        for entry in self._entries():
            if self._form is None or extra is None or entry.get(self._form.key) is not extra:
                entry.before_going = None
                entry.pop(self._form.key if self._form else "", None)
        self._borrowers = [weakref.ref(entry) for entry in self._entries() if entry.before_going]
        self._form, self._shape, self._held, self._row_sums = form, param.shape, extra, row_sums
        self.version = None if row_sums is not None or param.is_inference() else version_of(param)

    def lend(self, param: Tensor, form: WeightFormat, entry: dict[str, Any]) -> None:
        """Makes the bits in this entry of an optimizer's state the weight's."""
        self._borrowers = [ref for ref in self._borrowers if ref() is not entry]
        self.keep(param, form if form.key else None, entry.get(form.key), None)
        if form.key and isinstance(entry, Entry):
            self._held, entry.before_going = None, self._take_back
            self._borrowers.append(weakref.ref(entry))

    def free(self) -> None:
        """Those that an optimizer's state holds stay there."""
        for entry in self._entries():
            entry.before_going = None
        self._form, self._held, self._row_sums, self._borrowers = None, None, None, []

    def is_current(self, param: Tensor) -> bool:
        return self.version is None or self.version == version_of(param)

    def bits_for(self, param: Tensor) -> tuple[WeightFormat, Tensor] | None:
        """The format, and this rank's part of the bits that still belong to the weight."""
        form, extra, weight = self._form, self.tensor, local_part(param).detach()
        if form is None or extra is None or form.dtype != param.dtype or weight.is_meta:
            return None
        if not self.is_current(param) or is_released(local_part(extra)):
            return None
        sums = self._row_sums
        if self._shape != param.shape:  # as when embeddings are resized
            if is_sharded(param) or param.dim() == 0 or extra.shape[:1] + param.shape[1:] != self._shape:
                return None
            extra, sums = with_rows(extra, len(param)), None if sums is None else with_rows(sums, len(param))
        elif is_sharded(extra):
            extra = local_part(placed_like(extra, param))
        elif is_sharded(param):  # since they were kept
            cuts_rows = any(sharded_dims(param))
            extra = local_part(placed_like(extra, param))
            sums = None if sums is None or cuts_rows else local_part(placed_like(sums, param))
        if sums is not None:
            extra = extra * (row_sums(weight).to(extra.device) == sums.to(extra.device))
        return form, extra

    def has_overwritten_rows(self, param: Tensor) -> bool:
        """Of a whole weight, since its cast."""
        fits = self._form is not None and (self._shape, self._form.dtype) == (param.shape, param.dtype)
        return fits and self._row_sums is not None and not torch.equal(row_sums(param.detach()).cpu(), self._row_sums)

    def _entries(self) -> list[Entry]:
        return [entry for ref in self._borrowers if (entry := ref()) is not None]

    def _take_back(self, entry: Entry) -> None:
        if self._form is not None:
            self._held = entry.get(self._form.key)


def record_of(param: Tensor) -> LowBits:
    if not _has_record(param):
        _follow_modules()
    return _own_record(param)


def note_update(params: Iterable[Tensor]) -> None:
    for param in params:
        if _has_record(param) and not param.is_inference():
            getattr(param, _ATTRIBUTE).version = version_of(param)


def may_have_bits(param: Tensor) -> bool:
    return not nn.parameter.is_lazy(param) and (param.dtype in _EXACT_FORMATS or hasattr(param, _ATTRIBUTE))


def are_kept(param: Tensor) -> bool:
    """Whether it has any, without looking at the weight to see if they still belong to it."""
    return may_have_bits(param) and record_of(param).tensor is not None


def bits_of(param: Tensor) -> tuple[WeightFormat, Tensor] | None:
    return record_of(param).bits_for(param) if may_have_bits(param) else None


def joined(weight: Tensor, bits: tuple[WeightFormat, Tensor] | None) -> Tensor:
    """A copy of a plain tensor in fp32 or wider, with these low bits, which may be on another device."""
    if bits is None:
        return weight.to(full_dtype(weight), copy=True)
    value = torch.empty_like(weight, dtype=full_dtype(weight))
    for high, low, out in pieces(weight, bits[1], value):
        out.copy_(bits[0].decode(high, low.to(high.device)))
    return value


def in_format(weight: Tensor, bits: tuple[WeightFormat, Tensor], form: WeightFormat) -> Tensor:
    """The nearest bits in another format, beside the same weight. They stay on their device."""
    source, extra = bits
    if (source.key, source.extra_dtype) == (form.key, form.extra_dtype):
        return extra
    result = torch.empty(form.stored_shape(weight.shape), dtype=form.extra_dtype, device=extra.device)
    for high, low, out in pieces(weight, extra, result):
        out.copy_(form.remainder(high, source.decode(high, low.to(high.device))))
    return result


def value_of(param: Tensor) -> Tensor:
    """A copy of the weight in fp32 or wider."""
    return as_part_of(joined(local_part(param).detach(), bits_of(param)), param, param.shape)


def split(value: Tensor, dtype: torch.dtype, keep: bool = True) -> tuple[Tensor, Tensor | None]:
    """`value` in `dtype` and, in host memory, what that drops, if anything."""
    if dtype not in _EXACT_FORMATS or value.is_meta or value.dtype == dtype:
        return value.to(dtype), None
    form, local, exact = _EXACT_FORMATS[dtype], local_part(value).detach(), True
    weight = torch.empty_like(local, dtype=dtype)
    extra = torch.empty(local.shape, dtype=form.extra_dtype, device="cpu" if keep else "meta")
    for source, high, low in pieces(local, weight, extra):
        for destination, part in zip((high, low), form.encode(source.float()), strict=True):
            destination.copy_(part)
        exact = exact and (not keep or torch.equal(high.float(), source.float()))
    return as_part_of(weight, value, value.shape), None if exact else as_part_of(extra, value, value.shape)


def keep(model: nn.Module, extras: Mapping[int, Tensor | None]) -> None:
    """Gives the model's parameters, by their ids, the bits that `split` has returned, in place of any they had."""
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(param) in extras and may_have_bits(param):
                record = _filed.setdefault(module, {})[name] = _own_record(param)
                extra = extras[id(param)]
                sums = None if extra is None else row_sums(local_part(param).detach()).cpu()
                record.keep(param, _EXACT_FORMATS.get(param.dtype), extra, sums)


def saved_form(param: Tensor) -> dict[str, Any]:
    """The bits of a weight that has no state yet, as an entry of a state dict.

    They are bytes, because Accelerate moves every tensor of a new optimizer's state dict to the GPU.
    """
    if param.dtype not in _EXACT_FORMATS or is_sharded(param) or not (bits := bits_of(param)) or not param.numel():
        return {}
    weight = param.detach()
    extra = in_format(weight, bits, _EXACT_FORMATS[param.dtype])
    return {BYTES_KEY: extra.numpy(force=True).tobytes(), ROW_SUMS_KEY: row_sums(weight).cpu()}


def restore(param: Tensor, saved: Mapping[str, Any]) -> None:
    """Takes what `saved_form` made. The weight may be loaded before or after."""
    form = _EXACT_FORMATS.get(param.dtype)
    if form and not is_sharded(param) and len(saved[BYTES_KEY]) == param.numel() * form.extra_dtype.itemsize:
        extra = torch.frombuffer(bytearray(saved[BYTES_KEY]), dtype=form.extra_dtype).view(param.shape)
        record_of(param).keep(param, form, extra, saved[ROW_SUMS_KEY].cpu())


def free_low_bits(params: nn.Module | Iterable[Tensor]) -> None:
    """Frees the low bits that a model's weights hold, or these parameters. An optimizer's state keeps its own."""
    for param in filter(may_have_bits, params.parameters() if isinstance(params, nn.Module) else params):
        record_of(param).free()


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Cut, or padded with zeros, which stand for no low bits and for no average."""
    return torch.cat([tensor[:rows], tensor.new_zeros(max(rows - len(tensor), 0), *tensor.shape[1:])])


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few rows of each at a time."""
    if tensors[0].dim() < 2 or tensors[0].numel() <= _PIECE or tensors[0].device.type == "xla":
        return iter([tensors])
    rows = max(1, _PIECE // tensors[0].shape[1:].numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def row_sums(weight: Tensor) -> Tensor:
    bits = weight.view(torch.int16)
    if weight.dim() < 2:
        return bits.int()
    return torch.cat([piece.sum(tuple(range(1, weight.dim())), keepdim=True) for (piece,) in pieces(bits)])


def _has_record(param: Tensor) -> bool:
    return isinstance(getattr(param, _ATTRIBUTE, None), LowBits)


def _own_record(param: Tensor) -> LowBits:
    if not _has_record(param):
        setattr(param, _ATTRIBUTE, LowBits())
    return getattr(param, _ATTRIBUTE)


def _follow_modules() -> None:
    for module, records in list(_filed.items()):
        for name, record in records.items():
            if isinstance(param := getattr(module, name, None), nn.Parameter) and not _has_record(param):
                setattr(param, _ATTRIBUTE, record)
