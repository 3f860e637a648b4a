"""Each use of Ray's private interface, against the real Ray. These fail if a new Ray differs."""

import ast
import json
import os
import re
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import ray
import requests
from ray._private.accelerators import TPUAcceleratorManager
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

import ray_experiments
from ray_experiments.execution.ray import internals
from ray_experiments.execution.ray.session import RaySession

TWO_SESSIONS = """
import os, time, ray
from ray_experiments.execution.ray.session import RaySession, local_ray

@ray.remote(max_retries=0)
def print_and_exit(text):
    print(text, flush=True)
    time.sleep(2)
    os._exit(1)

for session, text in ((RaySession(1), "silenced"), (local_ray(1), "passed on")):
    with session:
        if text == "silenced":
            session.start()
        print("token", os.environ["RAY_AUTH_TOKEN"])
        ray.wait([print_and_exit.remote(text)])
        time.sleep(2)
    print("end of session")
"""
FITS_WITH_A_CALLBACK = """
import sys, tempfile
from contextlib import nullcontext
from ray_experiments.execution.ray import internals
from ray_experiments.execution.ray.session import local_ray

with local_ray(1), tempfile.TemporaryDirectory() as directory:
    print("loaded", "ray.tune" in sys.modules)
    from ray import tune

    for guard in (internals.disable_callback_telemetry(), nullcontext()):
        config = tune.RunConfig(storage_path=directory, callbacks=[tune.Callback()], verbose=0)
        with guard:
            tune.Tuner(lambda _: None, run_config=config).fit()
        print("loaded", "wandb" in sys.modules)
"""
SIGTERM_DURING_SHUTDOWN = """
import os, signal, sys, ray
from ray_experiments.core import interrupts
from ray_experiments.execution.ray.session import local_ray

def shut_down_and_signal(shutdown=ray.shutdown):
    shutdown()
    os.kill(os.getpid(), signal.SIGTERM)

def open_session():
    with local_ray(1):
        print("opened")
        return 0

ray.shutdown = shut_down_and_signal
interrupts.run_command(open_session)
"""
JOINS_AS_NODE = """
import sys, time
from ray_experiments.core import host, interrupts
from ray_experiments.execution.ray import internals

def join_cluster():
    with host.create_temp_directory(short=True) as directory:
        with internals.join_as_node(sys.argv[1], 3, directory):
            print("joined", flush=True)
            time.sleep(120)

interrupts.run_command(join_cluster)
"""


def test_no_other_file_uses_a_private_module_of_ray():
    users = set()
    for path in Path(ray_experiments.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
            if any(n.startswith("ray.") and "._" in n.replace(".__", "") for n in names):
                users.add(path.name)
    assert users == {"internals.py"}


def test_counting_gpus_asks_no_metadata_server_even_beside_tpus(monkeypatch):
    requested_urls = []

    def reject_request(url, **_):
        requested_urls.append(url)
        raise requests.ConnectionError

    monkeypatch.setattr(requests, "get", reject_request)
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (internals.count_gpus(), requested_urls) == (0, [])
    ResourceAndLabelSpec().resolve(is_head=False, node_ip_address="127.0.0.1")
    assert requested_urls, "Ray no longer asks, so NO_TPUS can go"


def test_loopback_is_chosen_though_ray_was_imported_earlier(monkeypatch):
    services = ray._private.services
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "192.0.2.1")
    with internals.force_loopback(False):
        assert ray.util.get_node_ip_address() == "192.0.2.1"
        with internals.force_loopback(True):
            assert ray.util.get_node_ip_address() == "127.0.0.1"


class TestAPrivateSession:
    @pytest.fixture(scope="class")
    @classmethod
    def session(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch, RaySession(2) as session:
            patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
            patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 2}))
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            before = set(psutil.Process().children())
            session.start()
            session.children = set(psutil.Process().children()) - before
            yield session

    def test_it_starts_two_daemons_outside_our_process_group(self, session):
        programs = {Path(child.cmdline()[0]).name for child in session.children}
        assert len(session.children) == 2
        assert programs == {"gcs_server", "raylet"}
        assert all(os.getpgid(child.pid) == child.pid for child in session.children)

    def test_its_dashboard_agent_has_no_server(self, session):
        [raylet] = [child for child in session.children if child.name() == "raylet"]
        [agent] = [child for child in raylet.children() if "Dashboard" in child.cmdline()[0]]
        assert not [socket for socket in agent.net_connections() if socket.status == "LISTEN"]

    def test_it_has_a_token_but_writes_nothing_to_home(self, session):
        assert ray._raylet.validate_authentication_token(f"Bearer {os.environ['RAY_AUTH_TOKEN']}")
        assert not ray._raylet.validate_authentication_token("Bearer guess")
        assert not list(Path.home().iterdir())

    def test_only_work_that_asks_sees_a_gpu(self, session):
        def get_visible_gpus(gpus):
            task = ray.remote(num_gpus=gpus)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
            return ray.get(task.remote())

        assert session.count_max_gpus() == ray.cluster_resources()["GPU"] == 2
        assert get_visible_gpus(0) == ""
        assert sorted(get_visible_gpus(2).split(",")) == ["0", "1"]

    def test_it_has_no_autoscaler(self, session):
        assert not internals.has_autoscaler()

    def test_ray_leaves_sigterm_alone(self, session):
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with internals.preserve_sigterm_handler():
                ray.init(ignore_reinit_error=True, logging_level="error")
            assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
            ray.init(ignore_reinit_error=True, logging_level="error")
            assert signal.getsignal(signal.SIGTERM) is not signal.default_int_handler
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    @pytest.mark.slow
    def test_another_node_joins_and_leaves_nothing(self, session, launch):
        node = launch(sys.executable, "-c", JOINS_AS_NODE, ray.get_runtime_context().gcs_address)
        node.wait_for(lambda: "joined" in node.out)
        assert len(ray.nodes()) == 2
        assert ray.cluster_resources()["CPU"] == 2 + 3
        node.terminate()
        assert node.wait(60) == 130
        assert not node.find_leaks(timeout=10)

    def test_closing_it_kills_the_daemons_without_waiting(self, session):
        daemons = session._watchdog.daemons
        session.close()
        assert [daemon.returncode for daemon in daemons] == [-signal.SIGKILL] * 2
        assert not os.environ.get("PYTHONBREAKPOINT", "").startswith("ray.")


@pytest.mark.slow
def test_sigterm_is_still_handled_while_the_session_closes(python):
    process = python(SIGTERM_DURING_SHUTDOWN)
    assert (process.wait(180), process.out.strip()) == (130, "opened"), process.err


@pytest.mark.slow
def test_each_session_has_its_own_token_and_only_local_ray_shows_output(python):
    process = python(TWO_SESSIONS)
    assert process.wait(180) == 0, process.err
    silent, public, _ = process.out.split("end of session\n")
    assert len(silent.splitlines()) == 1
    assert silent.strip() not in public
    assert "passed on" in public
    assert "A worker died" in public
    assert not process.err


@pytest.mark.slow
def test_tune_is_imported_during_start_up_and_leaves_wandb_alone(python):
    process = python(FITS_WITH_A_CALLBACK)
    assert process.wait(180) == 0, process.err
    assert re.findall(r"loaded (\w+)", process.out) == ["True", "False", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("is_patched", [False, True])
def test_tune_keeps_every_result_unless_it_is_patched(is_patched, tmp_path):
    from ray import tune

    class Stepper(tune.Trainable):
        def step(self):
            return {"done": self.iteration == 40}

    class ReferenceCounter(tune.Callback):
        def on_trial_result(self, **_):
            core_worker = ray._private.worker.global_worker.core_worker
            counts.append(len(core_worker.get_all_reference_counts()))

    counts = []
    run_config = tune.RunConfig(
        storage_path=str(tmp_path),
        callbacks=[ReferenceCounter()],
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    )
    patch = internals.release_processed_results() if is_patched else nullcontext()
    with ray_experiments.local_ray(cpus=1), patch:
        tune.Tuner(Stepper, run_config=run_config).fit()
    assert (counts[-1] - counts[0] < 10) == is_patched


@pytest.mark.slow
def test_a_starting_worker_is_not_killed_when_another_becomes_free(tmp_path, monkeypatch):
    from ray import tune

    from ray_experiments.execution.ray.tuner import OldestFirstScheduler

    def wait_for_file(name):
        deadline = time.monotonic() + 240
        while not (tmp_path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.1)

    class SlowStarter(tune.Trainable):
        """Trial 1's worker is still starting while the other worker runs trials 0, 2 and 3."""

        def setup(self, config):
            if config["index"] == 1:
                (tmp_path / "starting").write_text(str(os.getpid()))
                wait_for_file("done 3")

        def reset_config(self, config):
            return True

        def step(self):
            index = self.config["index"]
            wait_for_file("done 1" if index > 3 and (tmp_path / "done 3").exists() else "starting")
            (tmp_path / f"done {index}").write_text(str(os.getpid()))
            return {"done": True}

    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "2")
    with ray_experiments.local_ray(cpus=2):
        tune.Tuner(
            SlowStarter,
            param_space={"index": tune.grid_search(range(5))},
            tune_config=tune.TuneConfig(scheduler=OldestFirstScheduler(), reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=str(tmp_path / "tune"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    pids = {name: (tmp_path / name).read_text() for name in ("starting", "done 0", "done 1")}
    assert pids["starting"] == pids["done 1"] != pids["done 0"]


@pytest.mark.slow
def test_idle_workers_outlive_a_rung(tmp_path):
    """Optuna's rounds of eight wait for one slow run each, so all other workers become idle."""
    (tmp_path / "agent.py").write_text(
        "import os, time\nWORKER = os.getpid()\n"
        "def train(run, *, x):\n    time.sleep(2 * x**4)\n    return {'return': x, 'pid': WORKER}"
    )
    study = {
        "functions": {"A": f"{tmp_path}/agent.py:train"},
        "algorithms": {"A": {"x": {"uniform": [0, 1]}}},
        "search": {"method": "optuna", "samples": 32},
        "resources": {"cpus": 0.5},
    }
    results = ray_experiments.run(study, tmp_path / "out", cpus=2, wandb="off", figures=False)
    assert 1 < results.curves()["pid"].nunique() <= 4
