"""Keeps a model's weights in host memory. FSDP2 brings each layer to the GPU, and the CPU takes the step."""

from halfstep.integrations.streaming.setup import is_streamed, stream_weights

__all__ = ["is_streamed", "stream_weights"]
