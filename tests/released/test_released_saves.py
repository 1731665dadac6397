"""What halfstep 0.1 pickled or put in a distributed checkpoint loads whole and goes on. See make_fixtures.py."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from archives import unpacked
from distributed.gloo_ranks import on_ranks
from released_runs import AFTER, CHECKPOINTS, CHECKPOINTS_OF_TWO_RANKS, SETTINGS, Run, plain_objects

import halfstep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpacked("released_0.1", tmp_path_factory)


def unpickled(path):
    return pickle.loads(path.read_bytes())


def restored(folder, name, layout, loaded_as=None):
    run = Run(name, loaded_as or layout, seed=1)
    state = run.checkpoint()
    dcp.load(state, checkpoint_id=folder / f"{name}-{layout}")
    run.restore(state)
    return run


def assert_goes_on(run, folder, name, layout):
    expected = torch.load(folder / f"{name}-{layout}.expected", weights_only=True)
    torch.testing.assert_close(run.contents(), expected["saved"], rtol=0, atol=0)
    run.train(AFTER)
    error, moved = (
        (expected["weights"] - other).abs().sum() for other in (run.weights(), expected["saved"]["weights"])
    )
    assert error < SETTINGS[name].tolerance * moved
    assert run.scaler.get_scale() == expected["scale"]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_pickled_run_goes_on(saved, name):
    run = unpickled(saved / f"{name}-pickle.pickle")
    assert run.scaler.last_step.skipped.item() is False and run.scaler.last_step.grad_norm > 0
    assert_goes_on(run, saved, name, "pickle")


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "torch"])
def test_an_unpickled_optimizer_does_all_that_a_new_one_does(saved, name):
    old, new = pickle.loads(pickle.dumps(unpickled(saved / f"{name}-pickle.pickle"))), Run(name, "pickle")
    new.model.load_state_dict(old.model.state_dict())
    new.optimizer.load_state_dict(old.optimizer.state_dict())
    new.scaler.load_state_dict(old.scaler.state_dict())
    old.optimizer.load_state_dict(new.optimizer.state_dict())
    for run in old, new:
        run.model.append(late := torch.nn.Linear(2, 2).to(SETTINGS[name].dtype))
        late.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
        run.optimizer.add_param_group({"params": list(late.named_parameters("2"))})
        run.train(AFTER)
    torch.testing.assert_close(old.contents(), new.contents(), rtol=0, atol=0)
    assert old.optimizer.bytes_per_param() == new.optimizer.bytes_per_param()


def test_pickled_configs_errors_and_tasks_load(saved):
    old, new = unpickled(saved / "plain_objects.pickle"), plain_objects()
    for name, value in old.items():
        assert type(value) is type(new[name]) and vars(value).items() <= vars(new[name]).items()
        if name.startswith("optimizer="):
            params = [torch.ones(2, requires_grad=True)]
            assert (
                halfstep.build_optimizer(value, params).defaults == halfstep.build_optimizer(new[name], params).defaults
            )
        elif name.startswith("scaler="):
            assert halfstep.build_scaler(value).state_dict() == halfstep.build_scaler(new[name]).state_dict()
    assert str(old["ConfigError"]) == "a message" and old["Task"].build_model().in_features == 3


@pytest.mark.parametrize(("name", "layout"), CHECKPOINTS)
def test_a_distributed_checkpoint_goes_on(saved, name, layout):
    assert_goes_on(restored(saved, name, layout), saved, name, layout)


@pytest.mark.parametrize("name", [name for name, layout in CHECKPOINTS_OF_TWO_RANKS if layout == "sharded"])
def test_a_sharded_checkpoint_goes_on_without_shards(saved, name):
    assert_goes_on(restored(saved, name, "sharded", loaded_as="plain"), saved, name, "sharded")


@on_ranks(2)
def test_what_two_ranks_saved_goes_on(saved):
    for name, layout in CHECKPOINTS_OF_TWO_RANKS:
        assert_goes_on(restored(saved, name, layout), saved, name, layout)
    assert_goes_on(unpickled(saved / "adamw-bmuf.pickle"), saved, "adamw", "bmuf")
