"""Which parameters get Muon, and which AdamW."""

import copy

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import halfstep
from halfstep.training.tasks.transformer import ByteTransformer
from reference import params_of, take_steps


def with_option(optimizer, key, value):
    return {name for group in optimizer.param_groups if group[key] == value for name in group["param_names"]}


def hidden(params, **options):
    return with_option(halfstep.Muon(params, **options), "algorithm", "muon")


def transformer():
    return ByteTransformer(2, 16, 2, 8, 0.0)


BLOCKS = {
    f"blocks.{block}.{layer}.weight"
    for block in (0, 1)
    for layer in ("attention_in", "attention_out", "mlp_in", "mlp_out")
}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)  # which need not come last
        self.table = nn.Embedding(5, 8)
        self.cls_token, self.pos_embed = nn.Parameter(torch.zeros(1, 1, 8)), nn.Parameter(torch.zeros(1, 4, 8))
        self.smooth, self.patches = nn.Conv1d(8, 8, 3), nn.Conv2d(3, 8, 2)
        self.stack = nn.Parameter(torch.zeros(4, 8, 16))
        self.attention = nn.MultiheadAttention(8, 2, add_bias_kv=True)
        self.norm = nn.LayerNorm((4, 8))
        self.frozen = nn.Linear(8, 8).requires_grad_(False)


def test_a_language_model_is_divided_alike_as_a_model_by_names_and_in_groups(caplog):
    model = transformer()
    for params in model, model.named_parameters(), halfstep.parameter_groups(model):
        optimizer = halfstep.Muon(params)
        assert with_option(optimizer, "algorithm", "muon") == BLOCKS
        assert sorted(map(id, params_of(optimizer))) == sorted(map(id, model.parameters()))
        assert optimizer.param_groups[0]["adjust_lr_fn"] == "match_rms_adamw"
    assert not caplog.records


def test_every_kind_of_parameter_finds_its_place():
    optimizer = halfstep.Muon(Mixed(), weight_decay=0.3)
    matrices = {"smooth.weight", "patches.weight", "stack", "attention.in_proj_weight", "attention.out_proj.weight"}
    assert with_option(optimizer, "algorithm", "muon") == matrices
    decayed = {"head.weight", "table.weight", "cls_token", "pos_embed"}
    assert with_option(optimizer, "weight_decay", 0.3) == matrices | decayed
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in optimizer.describe().splitlines()}
    assert lines["smooth.weight"] == "8x8x3 muon 0.3 1 of 8x24"
    assert lines["stack"] == "4x8x16 muon 0.3 4 of 8x16"
    assert lines["norm.weight"] == "4x8 adamw 0" and "frozen.weight" not in lines


def test_the_output_layer_is_declared_tied_or_last():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    assert hidden(model) == {"1.weight", "2.weight"}
    declared, tied = copy.deepcopy(model), copy.deepcopy(model)
    declared.get_output_embeddings = lambda: declared[2]
    tied[2].weight = tied[0].weight
    assert hidden(declared) == hidden(tied) == {"1.weight", "3.weight"}
    assert hidden(nn.Linear(8, 8)) == {"weight"}


def test_patterns_and_a_groups_algorithm_override_the_choice():
    model = transformer()
    assert hidden(model, adamw="blocks.1") == {name for name in BLOCKS if ".0." in name}
    optimizer = halfstep.Muon(torch.compile(model), split={"*.attention_in": 3, "blocks.0.mlp_in.weight": [48, 16]})
    assert len(with_option(optimizer, "split", 3)) == 2 and len(with_option(optimizer, "split", (48, 16))) == 1
    groups = [
        {"params": model.embedding.named_parameters("embedding"), "algorithm": "muon"},
        {"params": model.blocks.named_parameters("blocks"), "algorithm": "adamw"},
    ]
    assert hidden(groups) == {"embedding.weight"}


def test_a_group_that_is_added_later_is_divided_and_keeps_its_options():
    model = transformer()
    optimizer = halfstep.Muon(model.blocks[0].named_parameters("first"))
    optimizer.add_param_group({"params": model.blocks[1].named_parameters("blocks.1"), "lr": 0.5, "name": "late"})
    assert [(g["algorithm"], g["lr"], g["name"]) for g in optimizer.param_groups[2:]] == [
        ("muon", 0.5, "late"),
        ("adamw", 0.5, "late"),
    ]
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": [("new", torch.ones(2, 2)), ("old", model.blocks[0].mlp_in.bias)]})
    assert len(optimizer.param_groups) == 4


def test_a_doubtful_choice_is_not_silent(caplog):
    halfstep.Muon(transformer().parameters())
    assert "takes every matrix for a hidden one" in caplog.text
    halfstep.Muon(nn.Embedding(4, 4))
    assert "found no hidden matrix" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: halfstep.Muon(m, adamw="*.router"), "'\\*.router', which names no trainable parameter"),
        (lambda m: halfstep.Muon(m.parameters(), split={"*.qkv": 3}), "goes by name"),
        (lambda m: halfstep.Muon([{"params": m.norm.named_parameters(), "algorithm": "muon"}]), "'weight'.*no matrix"),
        (lambda m: halfstep.Muon([{"params": m.parameters(), "algorithm": "adam"}]), "Did you mean 'adamw'"),
        (lambda m: halfstep.Muon(m.requires_grad_(False)), "no parameter with requires_grad"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        make(transformer())


def test_lazy_layers_are_trained_once_they_have_a_shape():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    optimizer = halfstep.Muon(model)
    model(torch.ones(3, 4))
    take_steps(optimizer, (1,))
    assert [name for name, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]] == ["0.weight"]


def test_a_config_builds_it_with_plain_values(tmp_path):
    config = OmegaConf.create({"_name": "muon", "split": {"*.attention_in": [16, 16, 16]}, "adamw": ["*.mlp_out"]})
    optimizer = halfstep.build_optimizer(config, transformer(), lr=0.01)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    groups = torch.load(tmp_path / "state.pt", weights_only=True)["param_groups"]
    assert [(group["split"], len(group["params"])) for group in groups[:2]] == [((16, 16, 16), 2), (1, 4)]


def test_use_muon_chooses_the_algorithm_and_the_reference_scale():
    model = transformer()
    groups = [
        {"params": list(model.embedding.named_parameters("embedding")), "use_muon": True},
        {"params": list(model.blocks.named_parameters("blocks")), "use_muon": False},
    ]
    optimizer = halfstep.Muon(groups)
    assert [(g["algorithm"], g["adjust_lr_fn"]) for g in optimizer.param_groups] == [
        ("muon", "original"),
        ("adamw", "original"),
    ]
    for options, message in ({"use_muon": "no"}, "True or False"), ({"use_muon": False, "algorithm": "muon"}, "both"):
        with pytest.raises(halfstep.ConfigError, match=message):
            optimizer.add_param_group({"params": [("new", torch.ones(2, 2))], **options})


def test_adamw_lr_is_the_rate_of_adamws_groups_unless_they_have_their_own():
    optimizer = halfstep.Muon(transformer(), lr=0.02, adamw_lr=3e-4)
    for number, options in enumerate([{}, {"lr": 0.5}, {"lr": 0.5, "adamw_lr": 0.25}]):
        optimizer.add_param_group({"params": nn.Linear(2, 2).named_parameters(f"late{number}"), **options})
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 3e-4, 3e-4, 0.02, 3e-4, 0.5, 0.5, 0.5, 0.25]
    assert not any("adamw_lr" in group for group in optimizer.param_groups)  # a distributed checkpoint would lack it
    with pytest.raises(halfstep.ConfigError, match="adamw_lr must be"):
        halfstep.Muon(transformer(), adamw_lr=-1)
