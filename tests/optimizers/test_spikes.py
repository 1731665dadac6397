"""Clipping by shares protects a real model from gradient spikes as global clipping does."""

import runpy
from pathlib import Path

import pytest

spikes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "spikes.py"))


@pytest.mark.integration
def test_release_ends_at_most_1_percent_above_global_clipping_only_if_it_clips():
    by_norm, by_shares, unclipped = map(spikes["validation_loss"], spikes["SETTINGS"].values())
    assert by_shares < 1.01 * by_norm and unclipped > 1.05 * by_norm
