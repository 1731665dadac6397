"""Casting, first weights, accumulation, recomputing and compiling."""

import pytest
import torch
from trainer_runs import FEW_UPDATES, USER_DIR, assert_same_state

from halfstep.errors import ConfigError
from halfstep.training.model import precision
from halfstep.training.model.building import build_model
from halfstep.training.ranks.strategies import Strategy
from halfstep.training.tasks.byte_lm import ByteLM

CPU = torch.device("cpu")
CONSTANT = "lr_scheduler=constant"


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_batch_norms_and_chosen_parameters_stay_in_fp32(train, name):
    exact, run = (train("task=convnet", f"precision={each}", base=FEW_UPDATES) for each in ("fp32", name))
    narrow = {key for key, value in run.checkpoint["model"].items() if value.itemsize == 2}
    assert narrow == {f"blocks.{block}.0.{kind}" for block in range(2) for kind in ("weight", "bias")}
    assert run.summary["valid_loss"] == pytest.approx(exact.summary["valid_loss"], rel=0.02)
    assert "names no parameter" in train("task=convnet", "task.keep=tail", base=FEW_UPDATES, code=1).err


@pytest.mark.parametrize("task", ["byte_lm", "convnet"])
@pytest.mark.parametrize(("optimizer", "name"), [("adam", "bf16"), ("adam", "fp16"), ("stock_adamw", "bf16")])
def test_the_first_weights_keep_their_low_bits(train, task, optimizer, name):
    settings = (f"task={task}", f"optimizer={optimizer}", "optimization.lr=0", "optimization.max_update=1")
    base = (*FEW_UPDATES, *["task.layers=1", "task.dim=16"] * (task == "byte_lm"))
    exact = train(*settings, base=base).checkpoint["model"]
    kept = train(*settings, f"precision={name}", base=base).checkpoint["full_precision"]
    assert kept and all(torch.equal(value, exact[key]) for key, value in kept.items())


def built(task):
    torch.manual_seed(0)
    return build_model(task, torch.float32, CPU, Strategy())


def test_a_model_built_piece_by_piece_equals_one_built_whole():
    class Whole(ByteLM):
        def build_model(self):
            model = super().build_model()
            assert not model.positions.is_meta
            return model

    sizes = {"layers": 2, "dim": 16, "context": 8}
    torch.testing.assert_close(built(ByteLM(**sizes)).state_dict(), built(Whole(**sizes)).state_dict(), rtol=0, atol=0)


def test_initial_weights_cover_ties_and_buffers_and_may_leave_nothing_out():
    class Tied(ByteLM):
        def build_model(self):
            model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
            model[1].weight = model[0].weight
            model.register_buffer("angles", torch.zeros(2), persistent=False)
            model.register_buffer("real", torch.ones(2, device="cpu"))
            return model

        def initial_weights(self, model):
            yield from self.values.items()

    task = Tied()
    task.values = {"1.weight": torch.full((3, 2), 3.0), "angles": torch.tensor([4.0, 5.0])}
    model = built(task)
    assert model[0].weight is model[1].weight and (model[0].weight == 3).all()
    assert (model.angles.tolist(), model.real.tolist()) == ([4, 5], [1, 1])
    del task.values["angles"]
    with pytest.raises(ConfigError, match="no value for angles"):
        built(task)


@pytest.mark.parametrize("optimizer", ["adam", "stock_adamw"])
def test_many_batches_are_summed_exactly_unless_the_run_says_no(train, optimizer):
    settings = ("task=constant_gradient", f"optimizer={optimizer}", "precision=bf16", "optimization.max_update=1")
    settings += ("optimization.update_freq=128", "dataset.batch_size=1")
    exact, rough = (
        train(*settings, f"optimization.exact_accumulation={x}", base=FEW_UPDATES) for x in ("null", "false")
    )
    assert exact.rows[0]["grad_norm"] == pytest.approx(0.7 * 2**0.5, rel=0.005)
    assert rough.rows[0]["grad_norm"] != pytest.approx(0.7 * 2**0.5, rel=0.02)
    assert "128 batches in fp32" in exact.out and "in fp32" not in rough.out
    assert exact.summary["bytes_per_param"] > rough.summary["bytes_per_param"]


def test_recomputing_changes_no_bit_and_may_change_on_resume(train):
    settings = ("task=convnet", "precision=bf16", CONSTANT)
    first = train(*settings, "common.checkpoint_activations=true", "optimization.max_update=3", base=FEW_UPDATES)
    assert "recomputing the activations of 2 layers" in first.out
    assert_same_state(train(*settings, base=FEW_UPDATES, into=first.folder), train(*settings, base=FEW_UPDATES))


def test_recomputing_keeps_fewer_activations(train):
    def saved_bytes(*settings):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            train("task.layers=8", "optimization.max_update=1", *settings)
        return sum(sizes)

    assert saved_bytes("common.checkpoint_activations=true") < saved_bytes() / 4


def test_recomputing_needs_layers(train):
    message = train(USER_DIR, "task=line", "common.checkpoint_activations=true", base=(), code=1).err
    assert "Define layers(model)" in message


@pytest.mark.integration
def test_a_compiled_model_keeps_its_emulated_products_and_resumes_without_compiling(train, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(precision, "cpu_multiplies", lambda dtype: False)
    seen, name_of = set(), precision._name_of
    monkeypatch.setattr(precision, "_name_of", lambda operator: (seen.add(name_of(operator)), name_of(operator))[1])
    settings = ("precision=bf16", CONSTANT, "dataset.max_valid_samples=4")
    counters.clear()
    first = train(*settings, "common.compile=true", "common.checkpoint_activations=true", "optimization.max_update=3")
    assert counters["stats"]["unique_graphs"] > 0 and "aten.mm.out" in seen and "aten.gelu.default" not in seen
    resumed, eager = train(*settings, into=first.folder), train(*settings)
    assert resumed.column("loss") == pytest.approx(eager.column("loss"), rel=2e-3)
    assert resumed.column("grad_norm") == pytest.approx(eager.column("grad_norm"), rel=2e-2)
