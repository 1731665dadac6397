"""Fine-tunes a Hugging Face language model on your text with the Trainer, in under 5.1 bytes a parameter.

    pip install transformers accelerate
    python examples/hf_trainer.py book.txt tuned

If the run is killed, start it again: it resumes from its last checkpoint, and ends with the same bits.
Afterwards, `AutoModelForCausalLM.from_pretrained("tuned")` loads the result in fp32.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
    default_data_collator,
)

import halfstep
from halfstep.integrations.hugging_face import use_halfstep


def last_whole_checkpoint(folder: Path) -> str | None:
    """A kill may leave the newest one half written, so each is marked once it is complete."""
    marked = [mark.parent for mark in folder.glob("checkpoint-*/complete")]
    return str(max(marked, key=lambda path: int(path.name.split("-")[1]))) if marked else None


class MarkCheckpoints(TrainerCallback):
    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        Path(f"{args.output_dir}/checkpoint-{state.global_step}/complete").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file, or a folder of them")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--encoding", help="of the text, if it is not UTF-8")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()

    try:
        text = halfstep.read_text(options.text, options.encoding).decode()
    except halfstep.ConfigError as error:  # worded for halfstep-train
        parser.error(str(error).replace("task.data ", "").replace("task.encoding", "--encoding"))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.context:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --context={options.context}.")
    rows = tokens.unfold(0, options.context, options.context)

    arguments = TrainingArguments(
        str(options.output),
        learning_rate=options.lr,
        weight_decay=0.01,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        save_steps=options.save_every,
        save_total_limit=3,
        logging_steps=10,
        report_to=[],
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
        data_collator=default_data_collator,
        callbacks=[MarkCheckpoints()],
    )
    # 2 bytes for the weight, 1 for its low bits, 2.06 for the moments, and none for the gradient.
    use_halfstep(trainer, dtype="bf16", weights="split8", moments="int8", gradients="release")
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(options.output))
    trainer.save_model()

    optimizer = halfstep.unwrap_optimizer(trainer.optimizer)
    optimizer.gradients = "release"  # as during training; train() has turned it off
    print(f"Saved {options.output}. {optimizer.backend} backend, {optimizer.bytes_per_param():.3f} bytes a parameter.")


if __name__ == "__main__":
    main()
