"""A parametrization or an adapter does not change what a layer is, for Muon or for `parameter_groups`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import halfstep
from reference import params_of, snapshot, take_steps


class Adapted(nn.Module):
    """Laid out as PEFT's LoRA layers are."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base.requires_grad_(False)
        if isinstance(base, nn.Embedding):
            self.lora_embedding_A = nn.ParameterDict({"default": torch.ones(2, 8)})
            self.trainable_tokens_delta = nn.ParameterDict({"default": torch.ones(3, 8)})
        else:
            self.lora_A = nn.ModuleDict({"default": nn.Linear(8, 2, bias=False)})


def adapted_model():
    torch.manual_seed(0)
    layers = {"head": Adapted(nn.Linear(8, 8)), "table": Adapted(nn.Embedding(8, 8)), "mlp": Adapted(nn.Linear(8, 8))}
    return nn.ModuleDict({**layers, "conv": parametrizations.weight_norm(nn.Conv1d(4, 6, 3))})


def described(params, **options):
    rows = (line.split() for line in halfstep.Muon(params, **options).describe().splitlines()[1:])
    return {row[0]: " ".join(row[4:]) for row in rows if row[2] == "muon"}


@pytest.mark.parametrize("give", [lambda model: model, lambda model: model.named_parameters()], ids=["model", "names"])
def test_only_the_adapters_of_hidden_layers_are_orthogonalised(give):
    found = {name: matrices for name, matrices in described(give(adapted_model())).items() if "base_layer" not in name}
    assert found == {"mlp.lora_A.default.weight": "1 of 2x8", "conv.parametrizations.weight.original1": "1 of 6x12"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
)
def test_a_parametrized_layer_is_treated_as_the_plain_one_and_is_not_evaluated(wrap):
    model = nn.Sequential(*map(wrap, [nn.Embedding(9, 4), nn.Conv1d(4, 6, 3), nn.Linear(6, 5), nn.Linear(5, 9)]))
    before = copy.deepcopy(model.state_dict())
    assert {name[0]: matrices for name, matrices in described(model).items()} == {"1": "1 of 6x12", "2": "1 of 5x6"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_muon_and_parameter_groups_spare_the_same_parameters_from_decay():
    class Scaler(nn.LayerNorm):
        pass

    model = adapted_model()
    model["a"], model["b"] = Scaler((2, 4)), nn.LayerNorm((2, 4))
    parametrize.register_parametrization(model["b"], "weight", nn.Softplus())
    spared = {"conv.bias", "a.weight", "a.bias", "b.bias", "b.parametrizations.weight.original"}
    for groups in halfstep.Muon(model).param_groups, halfstep.parameter_groups(model):
        assert {name for group in groups if not group["weight_decay"] for name in group["param_names"]} == spared


@pytest.mark.parametrize("gradients", ["native", "release"])
def test_state_of_the_earlier_split_brings_its_groups_and_a_bad_one_changes_nothing(gradients):
    def train(optimizer):
        sum(param.sin().sum() for param in params_of(optimizer)).backward()
        optimizer.step()
        optimizer.zero_grad()

    models = adapted_model(), adapted_model()
    earlier = halfstep.Muon(models[0], see_through=False, adam_eps=0.1, gradients=gradients)
    ours = halfstep.Muon(models[1], gradients=gradients)
    for optimizer in earlier, ours:
        train(optimizer)
    before, damaged = (ours.describe(), snapshot(ours)), copy.deepcopy(earlier.state_dict())
    damaged["state"][0]["momentum_buffer"] = torch.ones(3)
    with pytest.warns(UserWarning, match="see_through=False"), pytest.raises(ValueError, match="shape"):
        ours.load_state_dict(damaged)
    assert (ours.describe(), snapshot(ours)) == before

    models[1].load_state_dict(models[0].state_dict())
    with pytest.warns(UserWarning, match="another way"):
        ours.load_state_dict(earlier.state_dict())
    for optimizer in earlier, ours:
        train(optimizer)
    assert (ours.describe(), snapshot(ours)) == (earlier.describe(), snapshot(earlier))


def test_state_saved_when_use_muon_was_ignored_goes_on_as_it_was_divided():
    def groups(model, *flags):
        parts = [("0.weight", model[0].weight)], [("0.bias", model[0].bias), ("1.weight", model[1].weight)]
        return [{"params": part, **flag} for part, flag in zip(parts, flags, strict=True)]

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    earlier = halfstep.Muon(groups(model, {}, {}))
    ours = halfstep.Muon(groups(model, {"use_muon": True}, {"use_muon": False}))
    take_steps(earlier, (1,))
    with pytest.warns(UserWarning, match="another way"):
        ours.load_state_dict(earlier.state_dict())
    assert (ours.describe(), snapshot(ours)) == (earlier.describe(), snapshot(earlier))


@pytest.mark.integration
def test_pefts_own_layers_are_seen_through():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, tie_word_embeddings=False)
    for options in (
        {"target_modules": ["wte", "c_attn", "lm_head"], "modules_to_save": ["wpe"], "use_dora": True},
        {"target_modules": ["c_attn"], "trainable_token_indices": [1, 2], "modules_to_save": ["lm_head"]},
    ):
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(r=2, **options))
        trainable = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
        for params in model, trainable:
            found = {name.partition(".h.0.")[2]: matrices for name, matrices in described(params).items()}
            lora = "attn.c_attn.lora_{}.default.weight"
            assert found == {lora.format("A"): "1 of 2x8", lora.format("B"): "1 of 24x2"}
