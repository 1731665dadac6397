"""Which modules `stream_weights` brings to the GPU one at a time. tests/machine_code has the tests that need one."""

import pytest
import torch
from torch import nn

import halfstep
from halfstep.integrations.streaming.units import find_layers, named_layers, units_of


def network():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    stages = nn.ModuleList([nn.ModuleList([block(), block()]), nn.ModuleList([block()])])
    return nn.ModuleDict({"stem": nn.Linear(2, 2), "stages": stages})


def names_of(modules, model):
    names = {module: name for name, module in model.named_modules()}
    return [names[module] for module in modules]


def test_layers_are_what_a_model_declares_or_else_the_members_of_its_lists():
    model = network()
    assert names_of(find_layers(model), model) == ["stages.0.0", "stages.0.1", "stages.1.0"]
    model._no_split_modules = ["Linear"]
    assert names_of(find_layers(model), model) == ["stem", "stages.0.0.0", "stages.0.1.0", "stages.1.0.0"]
    plain = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    assert names_of(units_of(plain, find_layers(plain)), plain) == ["0", ""]


def test_patterns_name_the_outermost_modules_and_a_list_its_members():
    model = network()
    for layers in "stages.*", "stages", model.stages, [model.stages[0], "stages.1.0"]:
        assert names_of(named_layers(model, layers), model) == ["stages.0.0", "stages.0.1", "stages.1.0"]


@pytest.mark.parametrize("layers", ["blocks.*", [nn.Linear(2, 2)], [3]])
def test_a_layer_that_the_model_lacks_is_refused_even_without_a_gpu(layers):
    with pytest.raises(halfstep.ConfigError, match="no module of the model"):
        halfstep.stream_weights(network(), layers)


def test_layers_that_share_a_weight_stay_with_the_root():
    model = network()
    model.stages[0][0][0].weight = model.stem.weight
    assert names_of(units_of(model, find_layers(model)), model) == ["stages.0.1", "stages.1.0", ""]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_changes():
    model = network()
    params = list(map(id, model.parameters()))
    assert halfstep.stream_weights(model) is model and type(model) is nn.ModuleDict
    assert list(map(id, model.parameters())) == params and not torch.distributed.is_initialized()
