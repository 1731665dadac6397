"""plan_memory beside the measured peak of two training steps: python benchmarks/plan.py MODEL [--device cuda]"""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peaks import peak_bytes
from torch import Tensor, nn

import halfstep

TEXT = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "use_cache": False}


def llama() -> nn.Module:
    size = {"num_hidden_layers": 6, "intermediate_size": 1536, "vocab_size": 24000}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, **size, tie_word_embeddings=True))


def experts() -> nn.Module:
    size = {"num_hidden_layers": 4, "intermediate_size": 768, "vocab_size": 4000}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, **size))


def resnet() -> nn.Module:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def text_loss(model: Any) -> Tensor:
    tokens = torch.arange(2 * 192, device=model.device).view(2, -1)
    return model(tokens, labels=tokens).loss


def image_loss(model: Any) -> Tensor:
    return model(torch.randn(6, 3, 160, 160, dtype=torch.bfloat16, device=model.device)).logits.float().square().mean()


MODELS = {"llama": (llama, text_loss), "experts": (experts, text_loss), "resnet": (resnet, image_loss)}


def train(original: nn.Module, loss: Callable[[Any], Tensor], options: dict[str, Any], batches: int) -> None:
    model = copy.deepcopy(original)
    # At lr 0 each expert keeps its tokens. For every new shape the CPU would compile a product, and keep its code.
    optimizer = halfstep.AdamW(model.parameters(), lr=0.0, max_grad_norm=1.0, backend="fused", **options)
    for _ in range(2):  # only the second begins with all the state
        for _ in range(batches):
            loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # One for each process: the CPU's libraries keep compiled code for every shape, which would blur the next model.
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    build, loss = MODELS[arguments.model]
    model = halfstep.cast_model(build(), keep_low_bits=False).to(arguments.device)
    plans = [halfstep.plan_memory(model, loss, memory="1TB", reserve=0, accumulate=many) for many in (False, True)]
    single, accumulated = ([row for row in plan if not row.host_bytes] for plan in plans)
    print(f"{'setting':<32}{'planned MB':>12}{'measured MB':>13}{'error':>8}")
    for row, batches in (single[0], 1), (accumulated[-1], 2), (single[-1], 1):
        run = functools.partial(train, model, loss, row.options, batches)
        peak_bytes(run, arguments.device)  # loads the kernels and torch's libraries
        measured = peak_bytes(run, arguments.device)[0]
        setting = " ".join(row.options.values()) or "defaults"
        sizes = f"{row.device_bytes / 1e6:>12.0f}{measured / 1e6:>13.0f}"
        print(f"{setting:<32}{sizes}{row.device_bytes / measured - 1:>+8.1%}", flush=True)


if __name__ == "__main__":
    main()
