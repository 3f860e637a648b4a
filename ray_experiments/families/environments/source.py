"""The serialisable form of a study's environment, and how a worker loads and registers it."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ray_experiments import provenance
from ray_experiments.core.setting import Arrays
from ray_experiments.envs.control.factory import EnvDefinition, WrapperDefinition, is_builtin
from ray_experiments.errors import InputError
from ray_experiments.families.environments import exact_json
from ray_experiments.families.environments.config import EnvInputs
from ray_experiments.provenance.inputs import Inputs


class EnvObjects(NamedTuple):
    """A definition that holds objects of a script or notebook, and the specs to register for it."""

    definition: EnvDefinition
    specs: list[EnvSpec]


@dataclass(frozen=True)
class EnvSource:
    """All that another process needs to make a study's environment.

    Attributes:
        data: The bundle of the user's files.
        objects: Pickled `EnvObjects`, if `inputs.env_objects` says that there are any.
        directory: The study's directory, if the user's code runs. It then runs in a working copy.
    """

    inputs: EnvInputs
    data: Arrays = field(default_factory=dict)
    objects: bytes | None = None
    directory: str | None = None

    @contextmanager
    def open_definition(self) -> Iterator[EnvDefinition]:
        """Yield the definition for `make_env`, with the user's files available."""
        with self.open_observed() as (definition, _):
            yield definition

    @contextmanager
    def open_observed(self) -> Iterator[tuple[EnvDefinition, Callable[[], Inputs]]]:
        """Yield the definition, and a function that returns the inputs that user code has read."""
        with use_temporary_registry(), ExitStack() as stack:
            take_inputs: Callable[[], Inputs] = dict
            if self.data or self.directory:
                working_copy = provenance.open_working_copy(self.data, self.directory)
                take_inputs = stack.enter_context(working_copy).take_inputs
            definition, specs = self._load_objects()
            with use_temporary_registry(specs):
                yield definition, take_inputs

    def _load_objects(self) -> EnvObjects:
        inputs = self.inputs
        if inputs.env_objects is None:
            wrappers = tuple(
                WrapperDefinition(name, exact_json.decode(kwargs))
                for name, kwargs in inputs.wrappers
            )
            return EnvObjects(
                EnvDefinition(inputs.env, exact_json.decode(inputs.env_kwargs), wrappers), []
            )
        if self.objects is None:
            raise InputError(
                f"{inputs.env} was defined in a script or notebook, and the results hold "
                "no copy of it. Call `run` there again, which reuses the stored runs, and use the "
                "results that it returns."
            )
        return provenance.receive(self.objects)


def list_local_specs() -> list[EnvSpec]:
    """Return the registered specs that a new process would lack, such as a script's."""
    return [spec for spec in gym.registry.values() if not is_builtin(spec)]


def make_spec_portable(spec: EnvSpec) -> EnvSpec:
    """Return `spec` in a form that works in a worker, which cannot import the user's script."""
    if isinstance(spec.entry_point, str) and get_entry_module(spec) == "__main__":
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def get_entry_module(spec: EnvSpec) -> str:
    """Return the top-level module in which the environment is defined."""
    if isinstance(spec.entry_point, str):
        module = spec.entry_point.partition(":")[0]
    else:
        module = getattr(spec.entry_point, "__module__", None) or ""
    return module.partition(".")[0]


@contextmanager
def use_temporary_registry(specs: Iterable[EnvSpec] = ()) -> Iterator[None]:
    """Register `specs` with Gymnasium. On exit, unregister them and all that user code registered.

    A library's registrations are kept, because the library will not be imported again.
    """
    original = dict(gym.registry)
    added = {spec.id: spec for spec in specs}
    gym.registry.update(added)
    try:
        yield
    finally:
        for env_id in gym.registry.keys() - original.keys():
            if env_id in added or get_entry_module(gym.registry[env_id]) not in sys.modules:
                del gym.registry[env_id]
        gym.registry.update(original)
