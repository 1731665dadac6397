"""The streams and events of `torch.cuda`. device/streams.h keeps their order, so autograd sees the same ones."""

import time

import torch

from virtual_gpu import native

_CUDA = 1  # in c10::DeviceType


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or current_stream())
        self._seconds = time.perf_counter()

    def elapsed_time(self, later):
        """torch's own takes no subclass."""
        return 1000 * (later._seconds - self._seconds)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        stream = super().__new__(cls, **identity) if identity else super().__new__(cls, f"cuda:{_index(device)}")
        stream.cuda_stream = stream.stream_id
        return stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def default_stream(device=None):
    return Stream(stream_id=0, device_index=_index(device), device_type=_CUDA)


def current_stream(device=None):
    index = _index(device)
    return Stream(stream_id=native.device().get_stream(index), device_index=index, device_type=_CUDA)


def set_stream(stream):
    if stream is not None:
        _follow_the_program()
        native.device().set_stream(stream.device_index, stream.stream_id)


def begin_kernel(name, device, handle):
    native.device().begin_kernel(device, handle if _follow_the_program() else 0, name.encode())


def install():
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        default_stream=default_stream,
        current_stream=current_stream,
        set_stream=set_stream,
        synchronize=lambda device=None: native.device().synchronize_device(_index(device)),
        _sleep=lambda cycles: native.device().start_sleep(),
    )
    torch._C._cuda_getCurrentRawStream = lambda index: torch.cuda.current_stream(index).cuda_stream


def _follow_the_program():
    """A program that mocks `current_stream` has streams and waits of its own, which the race check cannot see."""
    follows = torch.cuda.current_stream is current_stream
    native.device().check_races(follows)
    return follows


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)
