"""A pruned run in W&B, before and after a later study completes it."""

import pytest

from .offline_reader import read_offline_runs

STUDY = {
    "env": "CartPole-v1",
    "total_steps": 1024,
    "rerun": False,
    "algorithms": {"PPO": {"batch_size": 256, "size": 8, "learning_rate": [1e-4, 1e-2]}},
}


@pytest.mark.slow
def test_a_pruned_run_has_no_score_until_it_is_complete(stored, server, assert_recorded):
    results = stored(STUDY | {"race": {"steps": [500, 1024]}}, wandb="online")
    [row] = results.instances.query("status == 'pruned'").to_dict("records")
    for runs in (server.list_runs(), read_offline_runs(results.folder)):
        [pruned] = [run for run in runs if run.summary["status"] == "pruned"]
        assert len(runs) == 2 and len(pruned.history) == 2 and "auc" not in pruned.summary
        assert pruned.summary["pruned_auc"] == row["pruned_auc"]

    results = stored(STUDY, wandb="online")
    assert_recorded(server.list_runs(), results)
    for run in server.list_runs():
        assert run.summary["status"] == "complete" and run.summary.get("pruned_auc") is None
