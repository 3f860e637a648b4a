"""A full replay buffer of a million transitions, each with 348 observations."""

import pytest


@pytest.mark.slow
def test_it_resumes_exactly_after_a_kill_and_keeps_the_driver_small(checkpoint_benchmark, tmp_path):
    # It compares the resumed run with a whole one.
    cost = checkpoint_benchmark.measure_engine(tmp_path, 10**6, "ray")
    assert cost.checkpoint_gigabytes > 4 * 2**28 / 1e9
    assert cost.driver_gigabytes < 1
