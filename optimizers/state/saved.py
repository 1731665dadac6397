"""The layout of a fused optimizer's state dict.

No key may be added to the groups, or to the state under options that a release had: a distributed checkpoint is loaded
by filling in the loader's own state dict, and fails on any key that it lacks.
"""

from __future__ import annotations

from halfstep.ops.formats.average import WIDE_OFFSET_KEY
from halfstep.ops.offload.host_dict import HostDict
from halfstep.ops.tensors.samples import with_samples
from halfstep.ops.tensors.sharding import is_sharded
from halfstep.optimizers.state import low_bits, migrate
from halfstep.optimizers.state.arrival import signature, template_of
from halfstep.optimizers.state.entry import OffloadedEntry, State
from halfstep.optimizers.state.store import StateStore

# These live in the groups, which are all that distributed checkpoints and other wrappers keep besides the state.
BOOKKEEPING = {"format_version": migrate.VERSION, "state_formats": None}
# A checkpoint loads with any value of these. torch wants them in the groups, and saves nothing for an empty dict.
UNSAVED_OPTIONS = ("offload", "ema_storage", "ema_warmup")


def get_ready(store: StateStore) -> None:
    """Brings the weights' own low bits into the state that is about to be saved or copied."""
    store.refuse_while_averaged(", so a checkpoint would resume from those")
    if not store.states and any(is_sharded(m.param) and low_bits.are_kept(m.param) for m in store.trained()):
        store.make_state()  # all or none, as torch's distributed checkpoints expect
    for member in store.with_state():
        state = store.entry_for(member)
        lacks_bits = low_bits.are_kept(member.param) and not low_bits.has_own(state, member.param)
        if (lacks_bits and member.storage.weight.key) or WIDE_OFFSET_KEY in state:  # which only version 1.1 saved
            store.with_low_bits(member)


def stamp(store: StateStore, state_dict: State) -> None:
    """Completes the state dict that torch has made."""
    # torch loads a full state dict only into state that is all on one device.
    kind = HostDict if any(isinstance(entry, OffloadedEntry) for entry in store.states.values()) else dict
    entries = state_dict["state"].items()
    state = {key: kind(low_bits.paired(dict(entry))) if isinstance(entry, dict) else entry for key, entry in entries}
    for group in state_dict["param_groups"]:
        group["state_formats"] = [signature(state.get(index, {})) for index in group["params"]]
        group["format_version"] = migrate.version_to_save(group)
        group.update({name: {} for name in UNSAVED_OPTIONS if name in group})
        if "weight_decay" in group and "_scale=" in str(group["state_formats"]):
            # torch's optimizers would take the codes for moments. They fail on a number in text, which we read.
            group["weight_decay"] = repr(float(group["weight_decay"]))
    state_dict["state"] = with_samples(state | low_bits_without_state(store), dict(enumerate(store.params)))
    store.template = template_of(state_dict, "state_formats")


def low_bits_without_state(store: StateStore) -> dict[int, State]:
    """Those of the weights that have had no step, by position."""
    waiting = (member for member in store.trained() if member.param.requires_grad and not store.has_state(member.param))
    return {member.position: bits for member in waiting if (bits := low_bits.saved_form(member.param))}
