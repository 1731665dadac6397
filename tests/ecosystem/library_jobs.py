"""A tiny job for each library that builds on the Trainer. Each returns a trainer, and a loader of its files."""

import torch

from ecosystem import tiny_models as tiny
from ecosystem.trainers import QUIET

# A large eps, because a key's bias has a gradient that is all rounding error, which Adam would turn into full steps.
USUAL = {
    **QUIET,
    **{"max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1, "save_steps": 3, "bf16": False},
    **{"learning_rate": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0, "adam_epsilon": 1e-4},
}
WORDS = tiny.TEXT.split()[:8]


def table(**columns):
    from datasets import Dataset

    return Dataset.from_dict(columns)


def sft(pretrained, folder, **arguments):
    from trl import SFTConfig, SFTTrainer

    texts = table(text=[f"{word} {tiny.TEXT[:10]}" for word in WORDS])
    return SFTTrainer(str(pretrained), SFTConfig(folder, **USUAL, **arguments), train_dataset=texts), tiny.load


def dpo(pretrained, folder, **arguments):
    from trl import DPOConfig, DPOTrainer

    pairs = table(prompt=WORDS, chosen=[" quiet moment"] * 8, rejected=[" purple step"] * 8)
    return DPOTrainer(str(pretrained), args=DPOConfig(folder, **USUAL, **arguments), train_dataset=pairs), tiny.load


def grpo(pretrained, folder, **arguments):
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        return [float(sum(tokens) % 7) for tokens in completion_ids]

    config = GRPOConfig(folder, num_generations=2, max_completion_length=4, beta=0.1, **USUAL, **arguments)
    return GRPOTrainer(str(pretrained), reward, config, train_dataset=table(prompt=WORDS)), tiny.load


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = {
        word: index for index, word in enumerate(dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    }
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    model = SentenceTransformer(str(folder), device="cpu")
    return model.append(Dense(32, 16))


def load_sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def sentences(pretrained, folder, **arguments):
    """Its loss has a classifier, with a rate of its own."""
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    model = sentence_model(folder / "base")
    config = SentenceTransformerTrainingArguments(
        folder, learning_rate_mapping={"classifier": 1e-2}, **USUAL, **arguments
    )
    pairs = table(first=WORDS, second=WORDS[::-1], label=[0, 1] * 4)
    return SentenceTransformerTrainer(model, config, pairs, loss=SoftmaxLoss(model, 16, 2)), load_sentence_model


def whisper(pretrained, folder, **arguments):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperConfig
    from transformers import WhisperForConditionalGeneration as Whisper

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = WhisperConfig(
        vocab_size=64, d_model=32, max_source_positions=8, begin_suppress_tokens=None, **sizes, **tokens
    )
    data = [{"input_features": torch.randn(80, 16), "labels": torch.randint(3, 64, (4,))} for _ in range(8)]
    settings = Seq2SeqTrainingArguments(
        folder, predict_with_generate=True, generation_max_length=4, **USUAL, **arguments
    )
    return Seq2SeqTrainer(Whisper(config), settings, train_dataset=data, eval_dataset=data), Whisper.from_pretrained


def resnet(pretrained, folder, **arguments):
    """A regression with batch norms, whose labels would not survive rounding."""
    from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=1))
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": 1001.0 + index} for index in range(8)]
    trainer = Trainer(model, TrainingArguments(folder, **USUAL, **arguments), train_dataset=data, eval_dataset=data)
    return trainer, type(model).from_pretrained


def unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)


JOBS = [sft, dpo, grpo, sentences, whisper, resnet]
