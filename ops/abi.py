"""The structs of csrc/tables.h. Every field is 8 bytes wide, so neither side has padding."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from halfstep.ops.tensors.layout import is_addressable
from halfstep.ops.tensors.sharding import whole

BLOCK_SIZE = 128
MAX_MOMENTS = 4
HYPER_WORDS = 480
UPLOAD_WORDS = 500
PREPARED_BYTES = 152
PREPARE_SLOTS, SUMMING_SLOTS = 256, 8
OPERANDS = 4 + MAX_MOMENTS
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
GRADIENT_CODES = 3


class Scalar(Structure):
    _fields_ = (("value", c_double), ("as_float", c_void_p), ("as_double", c_void_p))


class Selection(Structure):
    _fields_ = (
        ("count", c_int64),
        ("slots", c_void_p),
        ("first_chunks", c_void_p),
        ("sources", c_void_p),
        ("destinations", c_void_p),
    )


class UploadArgs(Structure):
    _fields_ = (("destination", c_void_p), ("count", c_int64), ("words", c_int64 * UPLOAD_WORDS))


class Factors(Structure):
    _fields_ = (
        ("stack", c_int64),
        ("rows", c_int64),
        ("columns", c_int64),
        ("tile_matrices", c_int64),
        ("tile_rows", c_int64),
        ("tile_columns", c_int64),
        ("bands", c_int64),
        ("strips", c_int64),
        ("column_plane", c_int64),
        ("row_plane", c_int64),
        ("keeps_old_roots", c_int64),
        ("item_lines", c_int64),
    )


class Scratch(Structure):
    _fields_ = (("memory", c_void_p), ("starts", c_void_p))


class ListRow(Structure):
    _fields_ = (
        ("numel", c_int64),
        ("source_dtype", c_int64),
        ("source_layout", c_void_p),
        ("scales", c_void_p),
        ("destination_dtype", c_int64),
        ("destination_layout", c_void_p),
        ("line_length", c_int64),
        ("factors", Factors),
    )


class ListArgs(Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("selection", Selection),
        ("chunk_elements", c_int64),
        ("first_chunk", c_int64),
        ("scratch", Scratch),
    )


class MeasureArgs(Structure):
    _fields_ = (
        ("list", ListArgs),
        ("partials", c_void_p),
        ("sums", c_void_p),
        ("scale", Scalar),
        ("max_norm", c_double),
        ("factor", c_void_p),
        ("skipped", c_void_p),
        ("grad_norm", c_void_p),
        ("first_bad", c_void_p),
    )


class CopyArgs(Structure):
    _fields_ = (("list", ListArgs), ("factor", Scalar), ("found_inf", c_void_p))


class UpdateRow(Structure):
    _fields_ = (
        ("numel", c_int64),
        ("line_length", c_int64),
        ("group", c_int64),
        ("noise_seed", c_int64),
        ("noise_offset", c_int64),
        ("step", c_void_p),
        ("grad_layout", c_void_p),
        ("weight_layout", c_void_p),
        ("state_layout", c_void_p),
        ("data", c_void_p * OPERANDS),
        ("scales", c_void_p * OPERANDS),
        ("whole_numel", c_int64),
        ("whole_rows", c_int64),
        ("row_means", c_void_p),
        ("column_means", c_void_p),
        ("factors", Factors),
    )


class Judging(Structure):
    _fields_ = (("limits", c_void_p), ("partials", c_void_p), ("sums", c_void_p), ("scale", Scalar))


class PrepareArgs(Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("selection", Selection),
        ("prepared", c_void_p),
        ("judging", Judging),
        ("skipped", c_void_p),
        ("factor", c_void_p),
        ("per_slot", c_int64),
        ("counts", c_int64),
        ("noise_salt", c_int64),
        ("first_group", c_int64),
        ("group_count", c_int64),
        ("hyper", c_double * HYPER_WORDS),
    )


class UpdateArgs(Structure):
    _fields_ = (
        ("rows", c_void_p),
        ("selection", Selection),
        ("first_chunk", c_int64),
        ("chunk_blocks", c_int64),
        ("prepared", c_void_p),
        ("partials", c_void_p),
        ("sums", c_void_p),
        ("scratch", Scratch),
    )


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def readable_on(device: torch.device, value: float | Tensor) -> float | Tensor:
    """The value in a form that `scalar` takes. The caller keeps it alive until the kernel is launched."""
    if not isinstance(value, Tensor):
        return float(value)
    value = whole(value)
    if (value.is_cpu and device.type != "cpu") or not is_addressable(value):
        return float(value)
    return value.to(device, torch.float64 if value.dtype == torch.float64 else torch.float32)


def scalar(value: float | Tensor) -> Scalar:
    if not isinstance(value, Tensor):
        return Scalar(value)
    return Scalar(as_double=value.data_ptr()) if value.dtype == torch.float64 else Scalar(as_float=value.data_ptr())
