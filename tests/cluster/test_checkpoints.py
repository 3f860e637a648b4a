"""A replay buffer is paused on one machine, and stored on another that shares no disk with it."""

import json
import secrets

import pandas as pd
import pytest

import ray_experiments
from ray_experiments.storage.checkpoints import CHUNK_BYTES
from ray_experiments.storage.store import Store

pytestmark = pytest.mark.slow


def test_a_promoted_run_reads_its_buffer_from_the_drivers_machine(
    checkpoint_benchmark, network, stored
):
    head, node = network.add("head"), network.add("node")
    for machine in (head, node):
        machine.environment["RAY_AUTH_TOKEN"] = head.environment.get(
            "RAY_AUTH_TOKEN", secrets.token_hex(16)
        )
    head_flags = ("--head", f"--node-ip-address={head.address}", "--include-dashboard=false")
    head.run("ray", "start", "--num-cpus=0", *head_flags)
    node.run("ray", "start", "--num-cpus=1", f"--address={head.address}:6379")
    study = checkpoint_benchmark.create_study(20_000, [1e-4, 1e-3])
    (head.home / "wide.py").write_text(checkpoint_benchmark.ENV_SOURCE)
    (head.home / "whole.yaml").write_text(json.dumps(study))
    (head.home / "raced.yaml").write_text(json.dumps(study | {"race": {"steps": [21_000, 24_000]}}))
    flags = ("--address", "auto", "--out", "out", "--no-figures", "--wandb", "off")
    head.run("rlsweep", "run", "raced.yaml", *flags)

    [path] = head.home.glob("out/progress/*.npz")
    assert path.stat().st_size > 3 * CHUNK_BYTES
    results = ray_experiments.load(head.home / "out")
    resumed = results.curves(results.best).drop(columns="status")
    [paused] = Store(results.folder).get_parts(21_000).read_run_ranges(resumed.index[:1], False)
    assert paused.arrays["Time"][0] == resumed["Time"].iloc[0]  # It did not start over.
    expected = stored(head.home / "whole.yaml").curves(results.best)
    pd.testing.assert_frame_equal(
        resumed.drop(columns="Time"), expected.drop(columns="Time"), check_exact=True
    )
