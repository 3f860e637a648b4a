"""Every use of Ray's private interface. Importing this file imports Ray.

Each is here because Ray has no public call or setting for it. Each has a test in
tests/execution/ray/test_internals.py, which fails if a new Ray behaves differently.
"""

import importlib
import json
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental import internal_kv

# On a machine with TPUs, Ray would ask Google's metadata server about them. It counts every other
# accelerator through local files and drivers.
NO_TPUS = {"TPU": 0}


def init_private_ray(cpus: int, directory: Path, listen_on: str | None, show_output: bool) -> None:
    """Start Ray on this machine and connect to it. Call it inside `intercept_daemons`.

    Args:
        cpus: The CPUs that it offers. It offers all of the machine's GPUs too.
        directory: Where it keeps its sockets and logs.
        listen_on: One of this machine's addresses, or None for loopback.
        show_output: Whether what workers print is passed on to this process.
    """
    with preserve_sigterm_handler():
        ray.init(
            address="local",
            num_cpus=cpus,
            resources=dict(NO_TPUS),
            include_dashboard=False,
            log_to_driver=show_output,
            logging_level="error",
            _temp_dir=str(directory),
            _node_ip_address=listen_on,
        )


@contextmanager
def intercept_daemons(
    daemons: list[subprocess.Popen], variables: Mapping[str, str], log_monitor: bool
) -> Iterator[None]:
    """Control which of its processes Ray starts inside this block, and how.

    Args:
        daemons: A list to which each process is added as it starts.
        variables: Environment variables for them and their workers, but not for this process.
        log_monitor: Whether to start the process that passes on what workers print.
    """

    def start_daemon(command: list[str], env: dict[str, str], **options: Any) -> subprocess.Popen:
        # Terminals and `timeout` signal a whole process group. The driver needs its daemons
        # until it has stopped, so each gets a group of its own.
        daemons.append(_Daemon(command, env=env | dict(variables), process_group=0, **options))
        return daemons[-1]

    with ExitStack() as stack:
        stack.enter_context(_patch_attribute(services, "ConsolePopen", start_daemon))
        # With the dashboard off, its process still starts, only to ask the cloud metadata
        # addresses where it runs.
        stack.enter_context(_patch_attribute(Node, "start_api_server", _do_nothing))
        # The rest only cost time and memory. The first is the autoscaler's monitor.
        stack.enter_context(_patch_attribute(Node, "start_monitor", _do_nothing))
        if not log_monitor:
            stack.enter_context(_patch_attribute(Node, "start_log_monitor", _do_nothing))
        # Ray then treats the dashboard's libraries as missing, so its agent starts no servers.
        stack.enter_context(_patch_attribute(utils, "get_dashboard_dependency_error", ImportError))
        yield


def import_tune_during_init() -> AbstractContextManager[None]:
    """Make `ray.init` import Tune during the second that it spends waiting for the raylet."""
    start_raylet = Node.start_raylet

    def start_raylet_and_import(*args: Any, **kwargs: Any) -> None:
        start_raylet(*args, **kwargs)
        importlib.import_module("ray.tune")

    return _patch_attribute(Node, "start_raylet", start_raylet_and_import)


@contextmanager
def join_as_node(address: str, cpus: int, directory: Path) -> Iterator[None]:
    """Add this machine to a cluster. Unlike `ray start`, it needs no `ray stop` afterwards."""
    settings = RayParams(
        gcs_address=address,
        node_ip_address=services.get_node_ip_address(address),
        num_cpus=cpus,
        resources=dict(NO_TPUS),
        temp_dir=str(directory),
        dashboard_agent_listen_port=0,
    )
    with preserve_sigterm_handler():
        node = Node(settings, head=False)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)


def count_gpus() -> int:
    """Count the GPUs that a private session would offer, without starting one."""
    resources = ResourceAndLabelSpec(resources=dict(NO_TPUS))
    return int(resources.resolve(is_head=False, node_ip_address="127.0.0.1").num_gpus)


def has_autoscaler() -> bool:
    """Return whether an autoscaler can add nodes to the cluster that this process has joined."""
    client = internal_kv.internal_kv_get_gcs_client()
    if client is None:
        return False
    # Autoscaler v2 requires each node to have a cloud instance's id.
    if any(node.instance_id for node in get_cluster_resource_state(client).node_states):
        return True
    # v1 reports node types. On a fixed cluster it is read-only, and generates a type for each node.
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    node_types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", {})
    read_only_types = {format_readonly_node_type(node["NodeID"]) for node in ray.nodes()}
    return not read_only_types.issuperset(node_types)


def force_loopback(is_enabled: bool) -> AbstractContextManager[None]:
    """Make Ray use the loopback address if `is_enabled`, and otherwise the machine's own.

    Ray has an environment variable for that, but reads it only once, when it is imported.
    """
    return _patch_attribute(ray_constants, "ENABLE_RAY_CLUSTER", not is_enabled)


@contextmanager
def preserve_sigterm_handler() -> Iterator[None]:
    """Prevent `ray.init` from handling SIGTERM, which it would turn into exit status 15.

    Its native crash handler would take SIGTERM too, and `ray.shutdown` would then reset the signal
    to its default action, which kills the driver before it has cleaned up.
    """
    with (
        _patch_attribute(utils, "set_sigterm_handler", _do_nothing),
        _patch_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def suppress_notices() -> AbstractContextManager[None]:
    """Suppress what Ray prints at any logging level, such as that a worker has died."""
    return _patch_attribute(worker, "print_to_stdstream", _do_nothing)


def disable_callback_telemetry() -> AbstractContextManager[None]:
    """Prevent Tune from importing W&B, MLflow and Comet, for usage statistics that are off."""
    from ray.air._internal import usage  # It is slow to import, and only a Tuner needs it.

    return _patch_attribute(usage, "tag_callbacks", _do_nothing)


def release_processed_results() -> AbstractContextManager[None]:
    """Make Tune drop its reference to a worker's result once it has processed it.

    It would keep all of them in the object store for as long as the worker lives, with every chunk
    of every checkpoint.
    """
    from ray.air.execution._internal.actor_manager import RayActorManager

    schedule_task = RayActorManager._schedule_tracked_actor_task

    def release_and_schedule(
        manager: Any, tracked_actor_task: Any, *args: Any, **kwargs: Any
    ) -> Any:
        futures = manager._tracked_actors_to_task_futures[tracked_actor_task._tracked_actor]
        pending = manager._actor_task_events._tracked_futures
        futures -= {future for future in futures if future not in pending}
        return schedule_task(manager, tracked_actor_task, *args, **kwargs)

    return _patch_attribute(RayActorManager, "_schedule_tracked_actor_task", release_and_schedule)


@contextmanager
def keep_idle_workers(seconds: float) -> Iterator[None]:
    """Make Tune keep its idle workers until `seconds` after a trial last ended.

    It would kill all but one whenever no trial is pending, as happens at each rung of a search. A
    trial that needs other resources still displaces them at once.
    """
    from ray.tune.utils.object_cache import _ObjectCache

    flush_workers, deadline = _ObjectCache.flush_cached_objects, 0.0

    def cache_worker(cache: Any, resources: Any, worker: Any) -> bool:
        nonlocal deadline
        deadline = time.monotonic() + seconds
        cache._cached_objects[resources].append(worker)
        cache._num_cached_objects += 1
        return True

    def flush_unless_recent(cache: Any, force_all: bool = False) -> Iterator[Any]:
        requested = [resources for resources, count in cache._max_num_objects.items() if count]
        idle = [resources for resources, workers in cache._cached_objects.items() if workers]
        is_blocking = any(first != second for first in requested for second in idle)
        if force_all or is_blocking or time.monotonic() > deadline:
            yield from flush_workers(cache, force_all)

    with (
        _patch_attribute(_ObjectCache, "cache_object", cache_worker),
        _patch_attribute(_ObjectCache, "flush_cached_objects", flush_unless_recent),
    ):
        yield


def has_worker(controller_wrapper: Any, trial: Any) -> bool:
    """Return whether a pending trial has its resources, and so a worker that is starting."""
    controller = controller_wrapper._tune_controller
    actor = controller._trial_to_actor.get(trial)
    return actor is not None and controller._actor_manager.is_actor_started(actor)


@contextmanager
def reset_token_cache() -> Iterator[None]:
    """Clear Ray's cached access token, now and after the block."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


class _Daemon(subprocess.Popen):
    """One of Ray's processes. It has no state to save, so it gets no graceful shutdown."""

    def terminate(self) -> None:
        self.kill()


@contextmanager
def _patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
