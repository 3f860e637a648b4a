"""A rule's input, `Step`, and its traced form, `Program`, which can be hashed and stored."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

# NumPy values when a rule is called directly, and symbols while it is being compiled.
type Scalar = Any
type Vector = Any

STEP_VECTORS = ("x", "next_x")  # The other fields of a Step are scalars.

# A node is (operation, arguments...), and its arguments are the indices of earlier nodes.
# A leaf is ("constant", a float as text), or ("step" | "state" | "parameter", an index).
Node = tuple[Any, ...]

LEAVES = ("constant", "step", "state", "parameter")
# These have NumPy's names and meanings, but a comparison gives 1.0 or 0.0.
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "power", "minimum", "maximum"),
    *("less", "less_equal", "equal", "not_equal"),
    *("negative", "absolute", "sqrt", "exp", "log", "sign", "tanh", "where"),
)
REDUCTIONS = ("sum", "max")  # These turn a vector into a scalar.
_NOT_ZERO_AT_ZERO = ("exp", "log", "power", "equal", "less_equal")


class Step(NamedTuple):
    """The step s, a, r, s'.

    On the first step, and after a state outside the region, `gamma`, `last_pi` and `last_rho`
    are 0 and `last_mu` is 1.
    """

    x: Vector  # the features of s
    next_x: Vector  # the features of s'
    reward: Scalar
    gamma: Scalar  # the previous step's discount, on the way into s
    next_gamma: Scalar  # this step's discount; 0 at termination
    pi: Scalar  # the target's probability of a
    mu: Scalar  # the behaviour's probability of a
    rho: Scalar  # pi / mu
    last_pi: Scalar  # this and the next two are the previous step's
    last_mu: Scalar
    last_rho: Scalar

    def td_error(self, w: Vector) -> Scalar:
        """Return δ = r + γ' w·x' − w·x, as one dot product with a vector shared by instances."""
        return self.reward - w @ (self.x - self.next_gamma * self.next_x)


@dataclass(frozen=True)
class Program:
    """One step of a rule.

    Attributes:
        nodes: The expression graph, in topological order.
        initial: For each state variable, a scalar's initial value, or None for a vector.
            The first is w.
        results: For each state variable, the index of the node that is its new value.
        parameters: The parameters' names.
        vector_starts: The index and initial value of each vector that does not start at zero.
    """

    nodes: tuple[Node, ...]
    initial: tuple[float | None, ...]
    results: tuple[int, ...]
    parameters: tuple[str, ...]
    vector_starts: tuple[tuple[int, float], ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Keys hash it, so `vector_starts` is omitted if empty."""
        data: dict[str, Any] = {
            "nodes": [list(node) for node in self.nodes],
            "initial": list(self.initial),
            "results": list(self.results),
            "parameters": list(self.parameters),
        }
        if self.vector_starts:
            data["vector_starts"] = [list(pair) for pair in self.vector_starts]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        """Invert `to_json`. No string in `data` can reach the generated code."""
        nodes: list[Node] = []
        for operation, *arguments in data["nodes"]:
            if operation not in LEAVES + ELEMENTWISE + REDUCTIONS:
                raise ValueError(f"a stored rule has the unknown operation {operation!r}")
            if operation == "constant":
                nodes.append((operation, repr(float(arguments[0]))))
            else:
                nodes.append((operation, *map(int, arguments)))
        return cls(
            nodes=tuple(nodes),
            initial=tuple(None if value is None else float(value) for value in data["initial"]),
            results=tuple(map(int, data["results"])),
            parameters=tuple(data["parameters"]),
            vector_starts=tuple((int(i), float(x)) for i, x in data.get("vector_starts", [])),
        )

    def get_operation(self, node: int) -> str:
        return str(self.nodes[node][0])

    def get_inputs(self, node: int) -> tuple[int, ...]:
        """Return the indices of the operands of `node`."""
        operation, *arguments = self.nodes[node]
        return () if operation in LEAVES else tuple(arguments)

    def get_vector_start(self, index: int) -> float:
        """Return the initial element value of vector state variable `index`, which is not w."""
        return dict(self.vector_starts).get(index, 0.0)

    @cached_property
    def is_vector(self) -> list[bool]:
        """For each node, whether it has a value for each feature."""
        flags: list[bool] = []
        for node, (operation, first, *_) in enumerate(self.nodes):
            if operation == "step":
                flags.append(Step._fields[first] in STEP_VECTORS)
            elif operation == "state":
                flags.append(self.initial[first] is None)
            elif operation in REDUCTIONS:
                flags.append(False)
            else:
                flags.append(any(flags[i] for i in self.get_inputs(node)))
        return flags

    @cached_property
    def ignores_unseen_features(self) -> bool:
        """Whether a feature that is always 0 provably keeps a zero state and changes no scalar.

        If so, each subtask can leave out the features that it never sees.
        """
        if self.vector_starts:
            return False
        is_zero: list[bool] = []  # For each node: is it a vector that is 0 at such a feature?
        for index in range(len(self.nodes)):
            operation = self.get_operation(index)
            if operation == "max" or (
                operation == "sum" and not is_zero[self.get_inputs(index)[0]]
            ):
                return False
            is_zero.append(self.is_vector[index] and self._is_zero_preserved(index, is_zero))
        return all(is_zero[node] for node in self.results if self.is_vector[node])

    def _is_zero_preserved(self, node: int, is_zero: list[bool]) -> bool:
        operation, inputs = self.get_operation(node), self.get_inputs(node)
        if operation == "multiply":
            # One zero factor is not enough: another could be infinite just there, as 1 / z is.
            return all(is_zero[i] for i in inputs if self.is_vector[i])
        if operation == "divide":
            return is_zero[inputs[0]] and not self.is_vector[inputs[1]]
        if operation == "where":
            return is_zero[inputs[1]] and is_zero[inputs[2]]
        return operation not in _NOT_ZERO_AT_ZERO and all(is_zero[i] for i in inputs)
