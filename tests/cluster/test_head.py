"""Reading the autoscaler's log. test_autoscaler.py checks the wording against Ray's autoscaler."""

from ray_experiments.cluster.head import LaunchFailureMonitor

NEW = "INFO node_provider.py:1 -- Failed to launch 8 nodes of type worker: Node Launch Exception "
OLD = "INFO node_launcher.py:1 -- NodeLauncher0: Failed to launch 2 node(s) of type gpu. "


def test_each_new_cause_is_reported_once(tmp_path):
    log = tmp_path / "monitor.log"
    log.write_text(f"{NEW}(Yesterday): It is over.\n")
    monitor = LaunchFailureMonitor(log)

    def append_and_poll(text):
        with log.open("a") as file:
            file.write(text)
        return "\n".join(monitor.poll_notices())

    assert (
        append_and_poll(f"INFO -- Launching 8 nodes of type worker.\n{NEW}(MaxSpotInstance") == ""
    )
    quota = append_and_poll("CountExceeded): Max spot instance count exceeded\n")
    assert "Max spot instance count exceeded" in quota and "Spot Instance Requests" in quota
    assert append_and_poll(f"{NEW}(MaxSpotInstanceCountExceeded): In another zone\n") == ""

    log.write_text("")  # as when it is rotated
    capacity = append_and_poll(f"{OLD}(InsufficientInstanceCapacity): There are none.\n")
    assert "gpu" in capacity and "There are none" in capacity and "quota" not in capacity


def test_a_cluster_without_an_autoscaler_has_no_failures(tmp_path):
    assert LaunchFailureMonitor(tmp_path / "absent.log").poll_notices() == []
