"""What the third release saved, in any way, opens whole and goes on. See make_third_fixtures.py."""

import pickle

import pytest
import torch
from archives import unpacked
from distributed.gloo_ranks import on_ranks
from released_runs import plain_objects
from resuming import assert_goes_on, restored
from second_release_runs import AFTER
from third_release_runs import SAVES, SHARDED, Run

import halfstep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpacked("third_release", tmp_path_factory)


@pytest.mark.parametrize(("name", "layout"), SAVES)
def test_a_saved_run_goes_on(saved, name, layout):
    run = restored(Run, saved / f"{name}-{layout}", name, layout)
    if name.startswith("unstepped"):
        run.optimizer.prepare()
    assert_goes_on(run, name, saved / f"{name}.expected")


@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_checkpoint_goes_on_without_shards(saved, name):
    run = restored(Run, saved / f"{name}-sharded-named", name, "named")
    assert_goes_on(run, name, saved / f"{name}-sharded.expected")


@on_ranks(2)
def test_what_two_ranks_saved_goes_on(saved):
    for name in SHARDED:
        run = restored(Run, saved / f"{name}-sharded-named", name, "named", sharded=True)
        assert_goes_on(run, name, saved / f"{name}-sharded.expected")


def test_pickled_master_weights_go_on(saved):
    run = pickle.loads((saved / "masters-pickle").read_bytes())
    run.optimizer.gradients = "native"  # which `train` asks for
    run.train(AFTER)
    weights = halfstep.full_precision_state_dict(run.model, run.optimizer)
    torch.testing.assert_close(weights, torch.load(saved / "masters.expected"), rtol=0, atol=1e-6)


def test_pickled_configs_load(saved):
    new = plain_objects()
    for name, value in pickle.loads((saved / "plain_objects").read_bytes()).items():
        assert type(value) is type(new[name])
        if name.startswith("optimizer="):
            built = [halfstep.build_optimizer(c, [torch.ones(2, 2, requires_grad=True)]) for c in (value, new[name])]
            assert built[0].defaults == built[1].defaults


@pytest.mark.integration
def test_a_model_that_was_pickled_after_use_halfstep_computes_and_resizes(saved):
    stored = torch.load(saved / "trainers_model", weights_only=False)
    model = stored["model"]
    torch.testing.assert_close(model(inputs_embeds=stored["embeddings"]).logits, stored["logits"])
    head = model.lm_head
    model.resize_token_embeddings(44, mean_resizing=False)
    assert model.lm_head is head and len(head.weight) == 44
