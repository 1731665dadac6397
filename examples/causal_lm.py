"""A task that fine-tunes a Hugging Face causal language model on your text. It needs `pip install transformers`.

    halfstep-train common.user_dir=examples/causal_lm.py task=causal_lm task.data=book.txt optimization.lr=5e-5

To turn the result into a folder that `from_pretrained` loads:

    python examples/causal_lm.py RUN_DIR OUTPUT_DIR
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import MISSING
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import halfstep
from halfstep.training.checkpoint.export import weights_of
from halfstep.training.checkpoint.store import Checkpoint

for client in "httpx", "httpx2":  # under Hydra, they would log every request to the Hub
    logging.getLogger(client).setLevel(logging.WARNING)


@dataclass
class CausalLMConfig(halfstep.TaskConfig):
    data: str = MISSING  # a text file, or a folder of them
    encoding: str | None = None
    model: str = "distilbert/distilgpt2"  # a name on the Hub, or a folder
    context: int = 128
    valid_fraction: float = 0.05


@halfstep.register_task("causal_lm", dataclass=CausalLMConfig)
class CausalLM(halfstep.Task):
    def __init__(self, **settings: Any) -> None:
        self.config = config = CausalLMConfig(**settings)
        longest = getattr(self._load(AutoConfig.from_pretrained), "max_position_embeddings", config.context)
        if not 2 <= config.context <= longest:
            raise halfstep.ConfigError(f"task.context must be from 2 to {longest} tokens, not {config.context}.")
        if not 0 < config.valid_fraction < 1:
            raise halfstep.ConfigError(f"task.valid_fraction must be between 0 and 1, not {config.valid_fraction}.")

    def build_model(self) -> torch.nn.Module:
        # from_pretrained returns the model with dropout off.
        return self._load(AutoModelForCausalLM.from_pretrained, dtype=torch.float32).train()

    def load_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        config = self.config
        text = halfstep.read_text(config.data, config.encoding).decode()
        tokens = self._load(AutoTokenizer.from_pretrained)(text, verbose=False)["input_ids"]
        count = len(tokens) // config.context
        if count < 2:
            raise halfstep.ConfigError(
                f"task.data has {len(tokens)} tokens, and task.context={config.context} needs {2 * config.context}."
            )
        samples = torch.tensor(tokens[: count * config.context]).view(count, config.context)
        held_out = min(max(round(count * config.valid_fraction), 1), count - 1)
        return samples[:-held_out], samples[-held_out:]

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=batch, use_cache=False).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    def _load(self, from_pretrained: Callable[..., Any], **options: Any) -> Any:
        try:
            return from_pretrained(self.config.model, **options)
        except (OSError, ValueError) as error:
            raise halfstep.ConfigError(f"Cannot load task.model {self.config.model!r}: {error}") from None


def export(checkpoint_file: Path, output_dir: Path) -> None:
    checkpoint = Checkpoint(checkpoint_file)
    source = checkpoint.contents["settings"]["task.model"]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.load_state_dict(weights_of(checkpoint))  # with the low bits of 16-bit weights
    model.save_pretrained(output_dir)
    AutoTokenizer.from_pretrained(source).save_pretrained(output_dir)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Save a fine-tuned model in Hugging Face's format.")
    parser.add_argument("run_dir", type=Path, help="the folder that holds checkpoint_last.pt")
    parser.add_argument("output_dir", type=Path)
    arguments = parser.parse_args()
    if not (last := arguments.run_dir / "checkpoint_last.pt").is_file():
        parser.error(f"{last} does not exist.")
    export(last, arguments.output_dir)
