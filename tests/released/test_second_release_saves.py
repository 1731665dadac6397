"""What the second release saved, in any way, opens whole and goes on. See make_second_fixtures.py."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from archives import unpacked
from distributed.gloo_ranks import on_ranks
from released_runs import plain_objects
from resuming import assert_goes_on, restored
from second_release_runs import AFTER, SAVES, SETTINGS, SHARDED, Run, build_model

import halfstep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:This state divides")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpacked("second_release", tmp_path_factory)


@pytest.mark.parametrize(("name", "layout"), SAVES)
def test_a_saved_run_goes_on(saved, name, layout):
    run = restored(Run, saved / f"{name}-{layout}", name, layout)
    assert run.optimizer.gradients == SETTINGS[name].options.get("gradients", "native")
    assert_goes_on(run, name, saved / f"{name}.expected")


@pytest.mark.parametrize("layout", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", ["int8", "int4", "average_float64", "release", "muon"])
def test_what_is_saved_again_before_a_step_is_still_whole(saved, name, layout):
    first, second = restored(Run, saved / f"{name}-{layout}", name, layout), Run(name, key=200)
    second.restore(copy.deepcopy(first.checkpoint("state_dict")), "state_dict")
    for run in second, pickle.loads(pickle.dumps(first)):
        assert_goes_on(run, name, saved / f"{name}.expected")


@pytest.mark.parametrize("layout", ["state_dict", "pickle"])
def test_a_float64_average_is_whole_when_only_some_have_been_converted(saved, layout):
    first = restored(Run, saved / f"average_float64-{layout}", "average_float64", layout)
    first.model.body.weight.grad = torch.ones_like(first.model.body.weight)
    first.optimizer.step()
    second = Run("average_float64", key=200)
    second.restore(copy.deepcopy(first.checkpoint("state_dict")), "state_dict")
    for run in second, pickle.loads(pickle.dumps(first)):
        assert torch.equal(run.weights(averaged=True), first.weights(averaged=True))


@pytest.mark.parametrize(("steps", "ema_storage"), [([], "fp32"), (AFTER, "fp32"), (AFTER, "offset")])
def test_a_float64_average_goes_through_a_flattened_checkpoint_again(saved, steps, ema_storage, tmp_path):
    first = restored(Run, saved / "average_float64-flattened", "average_float64", "flattened")
    first.train(steps)
    dcp.save(first.checkpoint("flattened"), checkpoint_id=tmp_path)
    second = Run("average_float64", key=200, ema_storage=ema_storage)
    dcp.load(state := second.checkpoint("flattened"), checkpoint_id=tmp_path)
    second.restore(state, "flattened")
    assert torch.equal(second.weights(averaged=True), first.weights(averaged=True))


@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_checkpoint_goes_on_without_shards(saved, name):
    assert_goes_on(
        restored(Run, saved / f"{name}-sharded-named", name, "named"), name, saved / f"{name}-sharded.expected"
    )


@on_ranks(2)
def test_what_two_ranks_saved_goes_on(saved):
    for name in SHARDED:
        run = restored(Run, saved / f"{name}-sharded-named", name, "named", sharded=True)
        assert_goes_on(run, name, saved / f"{name}-sharded.expected")


def test_pickled_configs_and_a_cast_model_load(saved):
    old, new = pickle.loads((saved / "plain_objects").read_bytes()), plain_objects()
    cast = build_model(SETTINGS["average"], 0)
    torch.testing.assert_close(old.pop("cast model").state_dict(), cast.state_dict(), rtol=0, atol=0)
    for name, value in old.items():
        assert type(value) is type(new[name])
        if name.startswith("optimizer="):
            built = [
                halfstep.build_optimizer(config, [torch.ones(2, 2, requires_grad=True)])
                for config in (value, new[name])
            ]
            assert built[0].defaults == built[1].defaults and built[0].gradients == built[1].gradients == "native"
