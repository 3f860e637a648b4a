"""Rollout actors: samplers in the trial's placement group, which are replaced when they die.

A sampler is an object with `sample(request)` and `close()`. The algorithm defines its requests.
This module forwards requests and responses without inspecting them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_experiments.execution.trial_runner import OutputCapture
from ray_experiments.families.environments.source import EnvSource
from ray_experiments.provenance.inputs import Inputs

MAX_ATTEMPTS = 4  # per request, with a new actor after each crash


class ActorReply(NamedTuple):
    """A sampler's response, with its output and the inputs that it read."""

    response: Any
    output: str
    inputs: Inputs


# The trial has already reserved a CPU for each actor. Requesting another would leave the first
# actor waiting for the CPU that the learner holds.
@ray.remote(num_cpus=0)
class RolloutActor:
    """Holds one sampler at a time."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._output = OutputCapture()

    def start_sampler(
        self, source: EnvSource, create_sampler: Callable[..., Any], *arguments: Any
    ) -> None:
        with self._output.redirect_output():
            self._resources.close()
            definition, self._take_inputs = self._resources.enter_context(source.open_observed())
            self._sampler = create_sampler(definition, *arguments)
            self._resources.callback(self._sampler.close)

    def sample(self, request: Any) -> ActorReply:
        with self._output.redirect_output():
            response = self._sampler.sample(request)
        output = self._output.read_output().decode(errors="replace")
        return ActorReply(response, output, self._take_inputs())

    def close(self) -> None:
        with self._output.redirect_output():
            self._resources.close()


class RolloutActorPool:
    """`actor_count` actors in a Ray session that is already running.

    Actor i runs on the CPU of the placement group's bundle i. The learner waits while they sample,
    so it shares the first actor's CPU.
    """

    def __init__(self, actor_count: int) -> None:
        self._group = ray.util.get_current_placement_group()
        self.handles = [self._start_actor(index) for index in range(actor_count)]
        self._sampler_refs: list[Any] = []
        self._inputs: Inputs = {}

    def start_samplers(
        self, source: EnvSource, create_sampler: Callable[..., Any], *arguments: Any
    ) -> None:
        """Call `create_sampler(env_definition, *arguments)` in each actor, asynchronously."""
        self._sampler_arguments = (source, create_sampler, *arguments)
        self._sampler_refs = [
            actor.start_sampler.remote(*self._sampler_arguments) for actor in self.handles
        ]

    def sample(self, requests: Sequence[Any]) -> list[Any]:
        """Send request i to actor i and return the responses. Print the actors' output here."""
        pending = [
            self.handles[index].sample.remote(request) for index, request in enumerate(requests)
        ]
        responses = []
        for index, request in enumerate(requests):
            reply = self._wait_for_reply(index, request, pending[index])
            print(reply.output, end="")
            self._inputs |= reply.inputs
            responses.append(reply.response)
        return responses

    def take_inputs(self) -> dict[str, str]:
        """Return and clear the inputs that all actors have read, as `Observer.take_inputs` does."""
        inputs, self._inputs = self._inputs, {}
        return inputs

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self.handles]
        ray.wait(closing, num_returns=len(closing), timeout=0.5)
        for actor in self.handles:
            ray.kill(actor)

    def _wait_for_reply(self, index: int, request: Any, pending: Any) -> ActorReply:
        for _ in range(MAX_ATTEMPTS - 1):
            try:
                return ray.get([self._sampler_refs[index], pending])[1]
            except ray.exceptions.RayTaskError:
                raise  # the sampler's own exception, which would only recur
            except ray.exceptions.RayError:
                actor = self.handles[index] = self._start_actor(index)
                self._sampler_refs[index] = actor.start_sampler.remote(*self._sampler_arguments)
                pending = actor.sample.remote(request)
        return ray.get(pending)

    def _start_actor(self, index: int) -> Any:
        strategy: Any = "DEFAULT"
        if self._group is not None:
            bundle = index % self._group.bundle_count
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        return RolloutActor.options(scheduling_strategy=strategy).remote()  # type: ignore[attr-defined]
