"""Conversion of observations and actions to and from flat rows, and of spaces to and from JSON."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from ray_experiments.errors import InputError


@dataclass(frozen=True)
class ObservationSpace:
    """Observations of any space with a fixed size, as `size` numbers. A Discrete one is one-hot."""

    space: gym.Space

    def __post_init__(self) -> None:
        try:
            gym.spaces.flatdim(self.space)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"its observations have no fixed size: {self.space}.") from error

    @cached_property
    def size(self) -> int:
        return gym.spaces.flatdim(self.space)

    @cached_property
    def is_vector(self) -> bool:
        """Whether the space is a Box with one axis."""
        return isinstance(self.space, Box) and len(self.space.shape) == 1

    def flatten(self, observation: Any) -> np.ndarray:
        """Return `observation` as an array of shape (size,), which may share its memory."""
        if self.is_vector:
            flat = np.asarray(observation).ravel()
        elif isinstance(self.space, Discrete):
            flat = self._encode_one_hot(self.space, observation)
        else:
            flat = np.asarray(gym.spaces.flatten(self.space, observation))
        if len(flat) != self.size:
            raise InputError(f"expected an observation of {self.size} numbers, not {len(flat)}.")
        return flat

    def _encode_one_hot(self, space: Discrete, observation: Any) -> np.ndarray:
        index = int(np.asarray(observation).item()) - int(space.start)
        if not 0 <= index < self.size:
            raise InputError(f"the observation {observation} is not in {space}.")
        flat = np.zeros(self.size, np.float32)
        flat[index] = 1
        return flat


@dataclass(frozen=True)
class ActionSpace:
    """Actions as a policy samples them: a float32 row of `columns` numbers.

    A Discrete, MultiDiscrete or MultiBinary action is one or more independent choices, and the row
    holds the index of each, counted from 0. A Box action is a draw from a Gaussian, which is
    rounded if the Box holds integers.
    """

    space: gym.Space

    def __post_init__(self) -> None:
        if not isinstance(self.space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise InputError(
                f"it has a {type(self.space).__name__} action space, {self.space}. "
                "Actions must be Discrete, MultiDiscrete, MultiBinary or Box."
            )

    @cached_property
    def choices(self) -> np.ndarray:
        """The number of options in each choice, as int64. Empty for a Box."""
        if isinstance(self.space, Discrete):
            return np.array([self.space.n], np.int64)
        if isinstance(self.space, MultiDiscrete):
            return np.array(self.space.nvec, np.int64).ravel()
        if isinstance(self.space, MultiBinary):
            return np.full(self.columns, 2, np.int64)
        return np.zeros(0, np.int64)

    @property
    def discrete(self) -> bool:
        """Whether the policy gives logits, and not the mean of a Gaussian."""
        return not isinstance(self.space, Box)

    @property
    def columns(self) -> int:
        """The length of a sampled row."""
        return int(np.prod(self.space.shape or ()))

    @property
    def outputs(self) -> int:
        """The width of the policy's last layer: all choices' logits in order, or the means."""
        return int(self.choices.sum()) if self.discrete else self.columns

    @property
    def bounded(self) -> bool:
        """Whether a Gaussian's draw can fall outside the space."""
        if not isinstance(self.space, Box):
            return False
        return bool(self.space.bounded_below.any() or self.space.bounded_above.any())

    def from_row(self, row: np.ndarray, clip: bool = True) -> Any:
        """Convert a sampled `row` to the environment's action. `clip` applies a Box's bounds."""
        return self.from_rows(row.reshape(1, -1), clip)[0]

    def from_rows(self, rows: np.ndarray, clip: bool = True) -> list[Any]:
        """Apply `from_row` to (n, columns) `rows`. No action shares their memory."""
        space: Any = self.space
        if self._first_index is not None:
            return [int(index) + self._first_index for [index] in rows.tolist()]
        actions = rows.reshape(len(rows), *space.shape)
        if isinstance(space, Box):
            if space.low.dtype.kind != "f":
                actions, clip = np.rint(actions), True
            if clip:
                actions = np.minimum(np.maximum(actions, space.low), space.high)
        actions = actions.astype(space.dtype)
        if isinstance(space, MultiDiscrete):
            actions += space.start
        return [actions[row, ...] for row in range(len(rows))]

    @cached_property
    def _first_index(self) -> int | None:
        """A Discrete space's first action. None for any other space."""
        return int(self.space.start) if isinstance(self.space, Discrete) else None


def serialize_space(space: gym.Space, bounds: bool) -> dict[str, Any] | None:
    """Return JSON values from which `deserialize_space` rebuilds `space`.

    A stored policy uses them to act without creating its environment.

    Args:
        bounds: Whether to keep a Box's bounds. An image's are large, and flattening needs none.

    Returns:
        None if `space` is or contains a type of space that Gymnasium does not define.
    """
    if isinstance(space, spaces.Box):
        box = {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype)}
        if bounds:  # as text, because JSON has no infinity
            box["low"] = [str(float(value)) for value in space.low.flat]
            box["high"] = [str(float(value)) for value in space.high.flat]
        return box
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        characters = "".join(space.character_list)
        return {"type": "Text", "max_length": space.max_length, "charset": characters}
    if isinstance(space, spaces.Dict):
        parts = [serialize_space(part, bounds) for part in space.values()]
        if None in parts or not all(isinstance(key, str | int) for key in space):
            return None
        return {"type": "Dict", "keys": list(space), "parts": parts}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        parts = [serialize_space(part, bounds) for part in space.spaces]
        name = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return None if None in parts else {"type": name, "parts": parts}
    return None


def deserialize_space(stored: dict[str, Any]) -> gym.Space:
    """Rebuild a space from the result of `serialize_space`."""
    parts = [deserialize_space(part) for part in stored.get("parts", ())]
    match stored["type"]:
        case "Box":
            return _deserialize_box(stored)
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["nvec"], stored["dtype"], start=stored["start"])
        case "MultiBinary":
            return spaces.MultiBinary(stored["n"])
        case "Text":
            return spaces.Text(stored["max_length"], charset=stored["charset"])
        case "Dict":
            return spaces.Dict(list(zip(stored["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case _:
            return spaces.OneOf(parts)


def _deserialize_box(stored: dict[str, Any]) -> spaces.Box:
    shape, dtype = tuple(stored["shape"]), np.dtype(stored["dtype"])
    if "low" not in stored:
        return spaces.Box(0, 1, shape, dtype.type)
    bounds = np.array([stored["low"], stored["high"]], float)
    if dtype.kind in "iu":
        # The largest 64-bit integers round up as floats, and would then overflow.
        bounds = np.minimum(bounds, np.nextafter(2.0**63, 0))
    low, high = bounds.astype(dtype).reshape(2, *shape)
    return spaces.Box(np.asarray(low), np.asarray(high), shape, dtype.type)
