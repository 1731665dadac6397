"""torch-xla on its CPU device, and counts of what it compiles and reads back."""

import os


def start():
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    import torch_xla

    return torch_xla.device()


def sync():
    import torch_xla

    torch_xla.sync(wait=True)


def reset_counts():
    from torch_xla.debug import metrics

    metrics.clear_all()


def counts():
    """Since `reset_counts`. A fallback is an operation that XLA lacks, run on the host."""
    from torch_xla.debug import metrics

    reads = metrics.metric_data("TransferFromDeviceTime")
    return {
        "compiles": metrics.counter_value("UncachedCompile") or 0,
        "reads": reads[0] if reads else 0,
        "fallbacks": metrics.executed_fallback_ops(),
    }
