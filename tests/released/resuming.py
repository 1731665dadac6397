"""Opens a run that a release saved, and checks where it goes from there."""

import pickle

import torch
import torch.distributed.checkpoint as dcp
from second_release_runs import AFTER


def restored(run_class, path, name, layout, sharded=False):
    if layout == "pickle":
        return pickle.loads(path.read_bytes())
    # A distributed checkpoint fills in the state that the loader has, so that must be the right algorithm's.
    options = {"see_through": False} if run_class.settings[name].adapted and layout != "state_dict" else {}
    run = run_class(name, key=100, sharded=sharded, **options)
    if layout == "state_dict":
        state = torch.load(path, weights_only=True)
    else:
        if layout == "direct":
            run.optimizer.prepare()
        state = run.checkpoint(layout)
        dcp.load(state, checkpoint_id=path)
    run.restore(state, layout)
    return run


def assert_goes_on(run, name, expected_path):
    expected = torch.load(expected_path, weights_only=True)
    contents = run.contents()
    for entry in *contents["state"].values(), *expected["saved"]["state"].values():
        entry.pop("RMS", None)  # Adafactor's export computes it from the weight, in the order of the shards
    torch.testing.assert_close(contents, expected["saved"], rtol=0, atol=0)
    run.train(AFTER)
    for key, averaged in ("weights", False), ("averages", True):
        # Narrow moments draw their noise anew, so they are held to the release's own distance from fp32 moments.
        exact, noise = expected[key]
        moved, error = ((exact - other).abs().sum() for other in (expected["saved"][key], run.weights(averaged)))
        rounding = 2e-3 if averaged else 0  # a release may have kept the average as an fp16 distance from the weight
        assert error < 1.3 * noise + (run.settings[name].tolerance + rounding) * moved, key
    assert run.scaler.get_scale() == expected["scale"]
