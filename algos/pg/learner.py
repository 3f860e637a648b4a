"""The policy-gradient update in PyTorch, with its network and action distributions."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch.optim.adam import adam

from ray_experiments.algos.common.hyperparameters import Activation
from ray_experiments.algos.common.normalization import (
    MAX_NORMALIZED,
    compute_normalizer,
    create_statistics,
    update_statistics,
)
from ray_experiments.algos.common.policy import Policy, get_layer_widths
from ray_experiments.algos.pg.config import PGConfig
from ray_experiments.algos.pg.episodes import (
    EpisodeBatch,
    compute_discounted_returns,
    compute_generalized_advantages,
    compute_std,
    standardize,
)
from ray_experiments.envs.control.catalog import EnvInfo

MAX_LOG_RATIO = 20.0  # an infinite importance ratio would make even a clipped gradient NaN


# Rows per pass. A pass then stays in the CPU's cache, and memory does not grow with the batch.
CHUNK_ROWS = 2048


class TorchMLP:
    """A PyTorch network with Glorot-uniform weights, zero biases and its own Adam state.

    All parameters are in one vector, laid out as `Policy.vector` is.

    Args:
        widths: The width of each layer, from the input to the output.
        log_std_count: The number of log standard deviations, which start at zero.
    """

    def __init__(
        self,
        widths: tuple[int, ...],
        log_std_count: int,
        rng: np.random.Generator,
        activation: Activation = "tanh",
    ) -> None:
        self._activate = torch.relu_ if activation == "relu" else torch.tanh_
        pieces = []
        for inputs, outputs in pairwise(widths):
            bound = math.sqrt(6 / (inputs + outputs))
            pieces += [rng.uniform(-bound, bound, (inputs, outputs)), np.zeros(outputs)]
        pieces.append(np.zeros(log_std_count))
        self.vector = torch.tensor(np.concatenate(pieces, axis=None), dtype=torch.float32)
        self.gradient = torch.zeros_like(self.vector)
        self._tensors = {
            "weights": self.vector,
            "adam_mean": torch.zeros_like(self.vector),
            "adam_square": torch.zeros_like(self.vector),
            "adam_steps": torch.zeros(1),
        }
        # Leaves that share memory with the vector, and whose gradients add up in `gradient`.
        sizes = [piece.size for piece in pieces]
        leaves = []
        for piece, values, gradient in zip(
            pieces, self.vector.split(sizes), self.gradient.split(sizes), strict=True
        ):
            leaves.append(values.view(piece.shape).detach().requires_grad_())
            leaves[-1].grad = gradient.view(piece.shape)
        self.log_std = leaves.pop()
        self._layers = list(zip(leaves[::2], leaves[1::2], strict=True))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        for matrix, biases in self._layers[:-1]:
            inputs = self._activate(torch.addmm(biases, inputs, matrix))
        matrix, biases = self._layers[-1]
        return torch.addmm(biases, inputs, matrix)

    def take_adam_step(
        self, compute_losses: Callable[[slice], torch.Tensor], rows: int, learning_rate: float
    ) -> None:
        """Take one Adam step on the mean loss. `compute_losses` returns one per row of a slice."""
        self.gradient.zero_()
        for start in range(0, rows, CHUNK_ROWS):
            (compute_losses(slice(start, start + CHUNK_ROWS)).sum() / rows).backward()
        # The functional form: torch.optim.Adam spends seconds importing the compiler.
        adam(
            [self.vector],
            [self.gradient],
            [self._tensors["adam_mean"]],
            [self._tensors["adam_square"]],
            [],
            [self._tensors["adam_steps"]],
            foreach=False,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def is_finite(self) -> bool:
        return all(np.isfinite(tensor.numpy()).all() for tensor in self._tensors.values())

    def get_state(self, prefix: str) -> dict[str, np.ndarray]:
        """Return copies of the weights and Adam's state, under names that start with `prefix`."""
        return {f"{prefix}_{name}": tensor.numpy().copy() for name, tensor in self._tensors.items()}

    def load_state(self, prefix: str, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._tensors.items():
            tensor.numpy()[:] = state[f"{prefix}_{name}"]


# `torch.distributions` is not used, because its checks cost more than the rest of a small update.
class MultiCategorical:
    """Independent categorical choices.

    Args:
        logits: (n, options of all choices), one choice after another.
        choices: The number of options in each.
    """

    def __init__(self, logits: torch.Tensor, choices: list[int]) -> None:
        # Transposed, since PyTorch vectorises over the last axis and there are few options.
        parts = logits.T.split(choices) if len(choices) > 1 else [logits.T]
        self._log_probabilities = [part.log_softmax(0) for part in parts]

    def compute_log_probability(self, actions: torch.Tensor) -> torch.Tensor:
        """Return (n,), for (n, choices) indices."""
        indices = actions.T.long()
        first, *others = (
            part.gather(0, indices[choice : choice + 1])[0]
            for choice, part in enumerate(self._log_probabilities)
        )
        return sum(others, start=first)

    def compute_entropy(self) -> torch.Tensor:
        """Return (n,)."""
        log_probabilities = torch.cat(self._log_probabilities)
        return -(log_probabilities.exp() * log_probabilities).sum(0)


class DiagonalGaussian:
    """Independent normal distributions, with means (n, dimensions) and `log_std` (dimensions,)."""

    def __init__(self, means: torch.Tensor, log_std: torch.Tensor) -> None:
        self._means, self._log_std = means, log_std
        self._constant = 0.5 * math.log(2 * math.pi) * len(log_std)

    def compute_log_probability(self, actions: torch.Tensor) -> torch.Tensor:
        """Return (n,), for (n, dimensions) actions."""
        deviations = (actions - self._means) * torch.exp(-self._log_std)
        return -0.5 * deviations.square().sum(1) - (self._log_std.sum() + self._constant)

    def compute_entropy(self) -> torch.Tensor:
        """Return a scalar, since it is the same at every step."""
        return self._log_std.sum() + self._constant + 0.5 * len(self._log_std)


class PGLearner:
    """One run's networks. Once `diverged` is true, updates do nothing and the run should stop."""

    def __init__(self, config: PGConfig, env_info: EnvInfo, seed: int) -> None:
        self.config, self._env = config, env_info
        self.diverged = False
        rng = np.random.default_rng(seed)
        inputs, actions = env_info.observations.size, env_info.actions

        def create_network(outputs: int, log_std_count: int) -> TorchMLP:
            widths = get_layer_widths(inputs, config.n_layers, config.size, outputs)
            return TorchMLP(widths, log_std_count, rng, config.activation)

        log_std_count = 0 if actions.discrete else actions.outputs
        self.networks = {"policy": create_network(actions.outputs, log_std_count)}
        if config.nn_baseline:
            self.networks["baseline"] = create_network(outputs=1, log_std_count=0)
        self._statistics = create_statistics(inputs) if config.normalize_observations else None

    def get_policy(self) -> Policy:
        """Return a copy of the current policy."""
        return Policy(
            self.networks["policy"].vector.numpy(),
            self._env.observations,
            self._env.actions,
            self.config.n_layers,
            self.config.size,
            self.config.activation,
            None if self._statistics is None else compute_normalizer(self._statistics),
        )

    @np.errstate(all="ignore")  # overflow ends in weights that are not finite, which is reported
    def update(self, batch: EpisodeBatch, progress: float = 0.0) -> None:
        """Learn from a batch that the current policy sampled.

        `progress` is the fraction of the run that preceded this batch, which `anneal` uses.
        """
        self.diverged = self.diverged or batch.unstable
        if self.diverged:
            return
        torch.set_num_threads(1)  # gradients' last bits depend on the number of threads
        config = self.config
        learning_rate = (
            config.learning_rate * (1 - progress) if config.anneal else config.learning_rate
        )
        observations = self._prepare_inputs(batch.observations)
        actions = torch.tensor(batch.actions)

        advantages = returns = compute_discounted_returns(
            batch, config.discount, config.reward_to_go
        )
        if config.nn_baseline:
            advantages = self._subtract_baseline(batch, observations, returns, learning_rate)
        if config.normalize_advantages:
            advantages = standardize(advantages)
        self._improve_policy(
            observations, actions, torch.tensor(advantages, dtype=torch.float32), learning_rate
        )
        # The observations' statistics are updated last, so that the gradient above was that of
        # the policy which sampled the batch.
        if self._statistics is not None:
            update_statistics(self._statistics, np.array(batch.observations))
        self.diverged = not all(network.is_finite() for network in self.networks.values())

    def get_distribution(self, observations: torch.Tensor) -> MultiCategorical | DiagonalGaussian:
        """Return the policy's action distribution for each row of `observations`."""
        network = self.networks["policy"]
        if self._env.actions.discrete:
            return MultiCategorical(network(observations), self._env.actions.choices.tolist())
        return DiagonalGaussian(network(observations), log_std=network.log_std)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return flat arrays from which `load_state` resumes bit for bit."""
        state = {"diverged": np.array([self.diverged], np.float32)}
        for name, network in self.networks.items():
            state |= network.get_state(name)
        if self._statistics is not None:
            state["observation_statistics"] = self._statistics.flatten()
        return state

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.diverged = bool(state["diverged"][0])
        for name, network in self.networks.items():
            network.load_state(name, state)
        if self._statistics is not None:
            self._statistics[:] = state["observation_statistics"].reshape(self._statistics.shape)

    def _prepare_inputs(self, observations: np.ndarray) -> torch.Tensor:
        """Return `observations` as a tensor, normalized if `normalize_observations` is set.

        It is always a copy. The rounding of a matrix product depends on how its data is aligned
        in memory, and PyTorch aligns its own copies in the same way every time.
        """
        if self._statistics is not None:
            mean, scale = compute_normalizer(self._statistics)
            observations = ((observations - mean) * scale).clip(-MAX_NORMALIZED, MAX_NORMALIZED)
        return torch.tensor(observations)

    def _subtract_baseline(
        self,
        batch: EpisodeBatch,
        observations: torch.Tensor,
        returns: np.ndarray,
        learning_rate: float,
    ) -> np.ndarray:
        """Compute the advantages with the current baseline, and train it for one step."""
        config, baseline = self.config, self.networks["baseline"]
        # All predictions are made before the step. Once fitted to this batch, they would depend on
        # its actions, which would bias the policy gradient.
        with torch.no_grad():
            final_predictions = (
                baseline(self._prepare_inputs(batch.final_observations))[:, 0].double().numpy()
            )
        predictions = np.empty(batch.steps)
        targets = torch.tensor(standardize(returns), dtype=torch.float32)

        def compute_squared_errors(rows: slice) -> torch.Tensor:
            outputs = baseline(observations[rows])[:, 0]
            predictions[rows] = outputs.detach().numpy()
            return (outputs - targets[rows]).square()

        # This fills `predictions` for every chunk of rows before it changes the weights.
        baseline.take_adam_step(compute_squared_errors, batch.steps, learning_rate)
        # The baseline learns standardized returns. Rescale its outputs, so that the predictions
        # have the mean and standard deviation of this batch's returns.
        values, final_values = (
            returns.mean() + compute_std(returns) * standardize(outputs, reference=predictions)
            for outputs in (predictions, final_predictions)
        )
        if config.gae_lambda is None:
            return returns - values
        return compute_generalized_advantages(
            batch, values, final_values, config.discount, config.gae_lambda
        )

    def _improve_policy(
        self,
        observations: torch.Tensor,
        actions: torch.Tensor,
        advantages: torch.Tensor,
        learning_rate: float,
    ) -> None:
        clip, entropy = self.config.clip, self.config.entropy
        old_log_probabilities: dict[int, torch.Tensor] = {}  # by chunk, from the first step

        def compute_losses(rows: slice) -> torch.Tensor:
            distribution = self.get_distribution(observations[rows])
            log_pi = distribution.compute_log_probability(actions[rows])
            advantage = advantages[rows]
            if clip is None:
                loss = -log_pi * advantage
            else:
                # The clipped surrogate of PPO (arXiv 1707.06347). Its first step is the plain one.
                log_ratio = log_pi - old_log_probabilities.setdefault(rows.start, log_pi.detach())
                ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
                clipped = ratio.clamp(1 - clip, 1 + clip)
                loss = -torch.minimum(ratio * advantage, clipped * advantage)
            return loss - entropy * distribution.compute_entropy() if entropy else loss

        for _ in range(self.config.gradient_steps):
            self.networks["policy"].take_adam_step(compute_losses, len(advantages), learning_rate)
