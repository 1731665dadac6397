"""The bits that a 16-bit weight has no room for.

They belong to the weight, which has a `LowBits` record as an attribute. While an optimizer trains the weight they lie
in its state. At any other time they lie in host memory.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, NibbleWeight, SplitWeight, WeightFormat
from halfstep.ops.offload.host_dict import on_host
from halfstep.ops.tensors.sharding import as_part_of, is_sharded, local_part, sharded_dims
from halfstep.optimizers.common.parameters import full_dtype
from halfstep.optimizers.state.allocate import holds_data, part_of, row_slices
from halfstep.optimizers.state.entry import Entry, State
from halfstep.torch_compat import fully_sharded_modules, version_of

Bits = tuple[WeightFormat, Tensor]  # a format, and this rank's part of its tensor

#: Each format by its key in a parameter's state.
FORMATS = {kind.key: kind for kind in (SplitWeight, NibbleWeight, CopiedWeight, KahanWeight)}
EXACT_FORMATS = {
    torch.bfloat16: SplitWeight(torch.bfloat16, torch.int16),
    torch.float16: CopiedWeight(torch.float16, torch.float32),
}
ROW_SUMS_KEY = "weight_row_sums"
_BYTES_KEY = "weight_low_bits"
_FREED = -1  # in place of a version, until the next update
_ATTRIBUTE = "_halfstep_low_bits"  # not a table of weak references: torch cannot swap a tensor that has one


class LowBits:
    """Where one weight's low bits are. They are void once someone has overwritten the weight.

    After a cast, sums of the weight's rows tell which were overwritten. Taking those after every step would cost a
    pass, so from then on the weight's version counter tells. Loaded bits have neither until the next step, because
    the model may be loaded after the optimizer.
    """

    def __init__(self) -> None:
        self.kept: State = {}  # while no optimizer has them
        self.version: int | None = None
        self.row_sums: Tensor | None = None
        self.watchers: list[object] = []
        self.holders: dict[int, Any] = {}  # weak references to the entries that share the bits, by their ids

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # a pickled parameter has none, and `torch.load` still accepts it

    def source(self) -> State:
        """The dict with the bits. They are looked up in it, because users move state to the host to free the GPU."""
        return next(filter(key_in, self._entries()), self.kept)

    def assign(self, param: Tensor, source: State, row_sums: Tensor | None = None) -> None:
        """Makes the bits in this dict the weight's, and removes any others from every optimizer's state."""
        for entry in self._entries():
            key = key_in(entry)
            if not key or entry[key] is not source.get(key):
                entry.pop(key, None)
                del self.holders[id(entry)]
        self.kept = source
        if isinstance(source, Entry):
            self.kept = {}
            self.holders[id(source)] = weakref.ref(source)
            source.hand_back = self._take_back
        self.row_sums = row_sums
        self.version = None if row_sums is not None or param.is_inference() else version_of(param)

    def _entries(self) -> list[Entry]:
        return [entry for ref in self.holders.values() if (entry := ref()) is not None]

    @torch.inference_mode(False)
    def _take_back(self, entry: Entry) -> None:
        was_last = self.holders.pop(id(entry), None) and not self.holders
        if was_last and self.version != _FREED and (key := key_in(entry)):
            self.kept = {key: on_host(entry[key]).clone()}  # a state dict may still hold that tensor


def record_of(param: Tensor) -> LowBits:
    attributes = vars(param)
    if not attributes.get(_ATTRIBUTE) and is_sharded(param):
        for module in {module for root in fully_sharded_modules() for module in root.modules()}:
            _pass_on(module)
    if not attributes.get(_ATTRIBUTE):
        attributes[_ATTRIBUTE] = LowBits()
    return attributes[_ATTRIBUTE]


def key_in(state: State) -> str:
    """The key of the low bits in this state, or an empty one."""
    return next((key for key in FORMATS if isinstance(state.get(key), Tensor)), "")


def has_own(state: State, param: Tensor) -> bool:
    """Whether the state has bits of its own. New state has only zeros, because the weight may yet be overwritten."""
    key = key_in(state)
    return bool(key and (id(state) in record_of(param).holders or local_part(state[key]).any()))


def format_in(state: State, dtype: torch.dtype) -> WeightFormat:
    """That of the state's low bits, if they can extend a weight of this dtype."""
    kind = FORMATS.get(key_in(state))
    if kind is None or (issubclass(kind, SplitWeight) and dtype != torch.bfloat16):
        return WeightFormat(dtype)
    return kind(dtype, state[kind.key].dtype)


def are_kept(param: Tensor) -> bool:
    """Whether it has any, without looking at the weight to see if they still belong to it."""
    return bool(key_in(record_of(param).source()))


def bits_of(param: Tensor, state: State | None = None) -> Bits | None:
    """This state's own bits, or else those that still belong to the weight."""
    record = record_of(param)
    sums = None
    if not (state and has_own(state, param)):
        if param.is_meta or (record.version is not None and record.version != version_of(param)):
            return None
        state = record.source()
        sums = record.row_sums
    state = unpaired(state, param)
    form = format_in(state, param.dtype)
    if not form.key or (extra := fitted(state[form.key], param, form.stored_shape(param.shape))) is None:
        return None
    if sums is not None and param.itemsize == 2:
        own = _row_sums(param)
        if not is_sharded(state[form.key]):  # the weight may have been resized or sharded since
            sums = own if any(sharded_dims(param)) else fitted(sums, param, (*param.shape[:1], *own.shape[1:]))
        extra = extra * (own == sums.cpu()).to(extra.device)
    return form, extra


def fitted(tensor: Tensor, param: Tensor, shape: tuple[int, ...]) -> Any:
    """This rank's part of a tensor that should have this shape, or None if it cannot be made to.

    Embeddings get resized. New rows are zeros, which stand for no low bits and for no average.
    """
    if tensor.shape != shape and tensor.shape[1:] == shape[1:] and not is_sharded(param):
        tensor = torch.cat([tensor, tensor.new_zeros(shape)])[: shape[0]]
    return part_of(tensor, param) if tensor.shape == shape and holds_data(tensor) else None


def value_of(param: Tensor, state: State | None = None) -> Tensor:
    """A copy of the weight in fp32 or wider."""
    return as_part_of(joined(local_part(param).detach(), bits_of(param, state)), param, param.shape)


@torch.inference_mode(False)
def put_into(state: State, param: Tensor, form: WeightFormat) -> None:
    """Gives state that has none of its own the weight's bits, in this format."""
    if form.key and not has_own(state, param) and (bits := bits_of(param)):
        extra = in_format(local_part(param).detach(), bits, form)
        state.pop(key_in(state), None)
        # In the same format it is the same tensor, so that two optimizers can take turns at no cost.
        state[form.key] = as_part_of(extra, param, form.stored_shape(param.shape))


def note_update(params: Iterable[Tensor]) -> None:
    """Call when these weights have moved together with their bits, so that a later overwrite can be told from that."""
    for param in params:
        if (record := getattr(param, _ATTRIBUTE, None)) and not param.is_inference():
            record.version = version_of(param)


def note_loaded(param: Tensor, state: Entry) -> None:
    """Makes loaded bits the weight's."""
    record = record_of(param)
    record.assign(param, state)
    record.version = None


def add_to_widened(param: Tensor, saved: State) -> None:
    """Adds saved bits to a weight that is now in fp32, unless its values have more than 16 bits already."""
    for weight in map(param.to, EXACT_FORMATS):
        if param.itemsize == 4 and torch.equal(weight.float(), param):
            param.copy_(value_of(weight, saved))
            return


def free_low_bits(params: nn.Module | Iterable[Tensor]) -> None:
    """Frees the low bits that a model's weights hold, or these parameters. An optimizer's state keeps its own."""
    for param in params.parameters() if isinstance(params, nn.Module) else params:
        record_of(param).version = _FREED
        record_of(param).kept = {}


def joined(weight: Tensor, bits: Bits | None) -> Tensor:
    """A copy of a plain tensor in fp32 or wider, with these low bits, which may be on another device."""
    if bits is None:
        return weight.to(full_dtype(weight), copy=True)
    form, extra = bits
    value = torch.empty_like(weight, dtype=full_dtype(weight))
    for rows in row_slices(weight):
        value[rows] = form.decode(weight[rows], extra[rows].to(weight.device))
    return value


def in_format(weight: Tensor, bits: Bits, form: WeightFormat) -> Tensor:
    """The nearest bits in another format, beside the same weight."""
    source, extra = bits
    if (source.key, source.extra_dtype) == (form.key, form.extra_dtype):
        return extra
    result = weight.new_empty(form.stored_shape(weight.shape), dtype=form.extra_dtype)
    for rows in row_slices(weight):
        result[rows] = form.remainder(weight[rows], source.decode(weight[rows], extra[rows].to(weight.device)))
    return result


def split(value: Tensor, dtype: torch.dtype, keep: bool = True) -> tuple[Tensor, Tensor | None]:
    """`value` in `dtype` and, in host memory, what that drops, if anything."""
    if dtype not in EXACT_FORMATS or value.is_meta or value.dtype == dtype:
        return value.to(dtype), None
    form = EXACT_FORMATS[dtype]
    local = local_part(value).detach()
    weight = torch.empty_like(local, dtype=dtype)
    extra = torch.empty(local.shape, dtype=form.extra_dtype, device="cpu" if keep else "meta")
    exact = True
    for rows in row_slices(local):
        source = local[rows].float()
        high, low = form.encode(source)
        weight[rows].copy_(high)
        extra[rows].copy_(low)
        exact = exact and (not keep or torch.equal(high.float(), source))
    return as_part_of(weight, value, value.shape), None if exact else as_part_of(extra, value, value.shape)


def keep(model: nn.Module, extras: Mapping[int, Tensor | None]) -> None:
    """Gives the model's parameters, by their ids, the bits that `split` has returned, in place of any they had."""
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(param) in extras:
                keep_for(param, extras[id(param)])
                vars(module).setdefault(_ATTRIBUTE, {})[name] = record_of(param)
                _watch(param, module)


def keep_for(param: Tensor, extra: Tensor | None) -> None:
    """The same for one parameter."""
    if extra is None:
        record_of(param).assign(param, {})
    else:
        record_of(param).assign(param, {EXACT_FORMATS[param.dtype].key: extra}, _row_sums(param))


def saved_form(param: Tensor) -> State:
    """The bits of a weight that has no state yet, as an entry of a state dict.

    They are bytes, because Accelerate moves every tensor of a new optimizer's state dict to the GPU.
    """
    if param.dtype not in EXACT_FORMATS or is_sharded(param) or not (bits := bits_of(param)) or not param.numel():
        return {}
    extra = in_format(param.detach(), bits, EXACT_FORMATS[param.dtype])
    return {_BYTES_KEY: extra.numpy(force=True).tobytes(), ROW_SUMS_KEY: _row_sums(param)}


def restore(param: Tensor, saved: State) -> None:
    """Takes what `saved_form` made. The weight may be loaded before or after."""
    form = EXACT_FORMATS.get(param.dtype)
    if form and not is_sharded(param) and len(saved[_BYTES_KEY]) == param.numel() * form.extra_dtype.itemsize:
        extra = torch.frombuffer(bytearray(saved[_BYTES_KEY]), dtype=form.extra_dtype)
        record_of(param).assign(param, {form.key: extra.view(param.shape)}, saved[ROW_SUMS_KEY])


def paired(state: State) -> State:
    """With 16 low bits seen as pairs of bytes: neither gloo nor NCCL can gather or broadcast int16."""
    extra = state.get(SplitWeight.key)
    if extra is None or extra.dtype != torch.int16:
        return state
    pairs = local_part(extra).contiguous().unsqueeze(-1).view(torch.uint8)
    return {**state, SplitWeight.key: as_part_of(pairs, extra, (*extra.shape, 2))}


def unpaired(state: State, param: Tensor) -> State:
    """Undoes `paired`, and cuts the bits as the parameter is cut."""
    pairs = state.get(SplitWeight.key)
    if not isinstance(pairs, Tensor) or (pairs.dtype, pairs.shape) != (torch.uint8, (*param.shape, 2)):
        return state
    extra = part_of(pairs, param).flatten().clone().view(torch.int16).view(local_part(param).shape)
    return {**state, SplitWeight.key: as_part_of(extra, param, param.shape)}


def _row_sums(param: Tensor) -> Tensor:
    bits = local_part(param).detach().view(torch.int16)
    if bits.dim() < 2:
        return bits.int().cpu()
    return torch.cat([bits[rows].sum(tuple(range(1, bits.dim())), keepdim=True) for rows in row_slices(bits)]).cpu()


def _watch(param: Tensor, module: nn.Module) -> None:
    """Sharding and XLA put new parameters in a model. When the old one goes, its record passes to the new one."""
    owner = weakref.ref(module)
    lives_as_long = vars(param).setdefault("_halfstep_alive", OrderedDict())

    def on_death(_: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # when this module's names may be gone
            _pass_on(owner())

    record_of(param).watchers.append(weakref.ref(lives_as_long, on_death))


def _pass_on(module: nn.Module | None) -> None:
    """Gives each new parameter of the module the record of the one that it replaced, or else an empty one."""
    for name, param in () if module is None else module.named_parameters(recurse=False):
        if not vars(param).get(_ATTRIBUTE):
            vars(param)[_ATTRIBUTE] = vars(module).get(_ATTRIBUTE, {}).get(name) or LowBits()
