"""Clipping by shares protects a real model from gradient spikes as global clipping does."""

import runpy
from pathlib import Path

import pytest

spikes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "spikes.py"))


@pytest.mark.integration
def test_release_ends_within_1_percent_of_global_clipping_only_if_it_clips():
    by_norm, by_shares, unclipped = map(spikes["validation_loss"], spikes["SETTINGS"].values())
    assert by_shares == pytest.approx(by_norm, rel=0.01) and unclipped > 1.05 * by_norm
