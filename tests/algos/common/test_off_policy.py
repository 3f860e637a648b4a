"""The compiled DQN and SAC, against the PyTorch templates and against known values."""

import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from ray_experiments.algos.dqn.config import DQNConfig
from ray_experiments.algos.dqn.learner import DQNLearner
from ray_experiments.algos.nn.mlp import get_unpadded_views
from ray_experiments.algos.sac.config import SACConfig
from ray_experiments.algos.sac.learner import SACLearner
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.templates import dqn, sac

DISCRETE = Discrete(3, start=-1)
LOW, HIGH = np.float32([-1, 0]), np.float32([3, 0.5])
BOX = Box(LOW, HIGH)
ACTION_SPACES = pytest.mark.parametrize("actions", [DISCRETE, BOX], ids=["DQN", "SAC"])


@pytest.fixture(autouse=True)
def single_thread():
    """PyTorch's threads slow these tiny networks down."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


class RecordingWalk(gym.Env):
    """A noisy walk that terminates and truncates at random, and appends its steps to `steps`."""

    observation_space = Box(-np.inf, np.inf, (17,))

    def __init__(self, actions, steps):
        self.action_space, self.steps = actions, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.standard_normal(17, np.float32)
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        previous, push = self.position, float(np.sum(action))
        self.position = 0.8 * previous + 0.1 * push + self.np_random.random(17, np.float32) - 0.5
        reward, (terminated, truncated) = push * float(previous[0]), self.np_random.random(2) < 0.12
        self.steps.append((previous, action, reward, self.position, terminated, truncated))
        return self.position, reward, terminated, truncated, {}


class Loop(gym.Env):
    """One state, whose reward depends on the action. It terminates at each step, or never."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, actions, get_reward, terminates):
        self.action_space, self.get_reward, self.terminates = actions, get_reward, terminates

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(self.get_reward(action)), self.terminates, False, {}


def create_learner(env, total_steps, row_count=1, seed=1, **parameters):
    """Create DQN or SAC, whichever suits `env`, which is an id or a function."""
    definition = EnvDefinition(env)
    info = catalog.describe_env(definition, play=False)
    learner_type, config_type = (
        (DQNLearner, DQNConfig) if info.actions.discrete else (SACLearner, SACConfig)
    )
    return learner_type(config_type(**parameters), definition, info, seed, total_steps, row_count)


def create_recorded_learner(actions, total_steps, **parameters):
    steps = []
    learner = create_learner(lambda: RecordingWalk(actions, steps), total_steps, **parameters)
    return learner, steps


def scale_to_unit(action):
    return 2 * (action - LOW) / (HIGH - LOW) - 1


def list_tensors(network, flat):
    """Return the parts of `flat` in the order and shapes of a PyTorch module's parameters."""
    return [torch.from_numpy(view.T) for view in get_unpadded_views(network, flat)]


def assert_close(actual, expected, tolerance=1e-4):
    """Compare arrays, relative to the largest expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


class TemplateTwin:
    """A template in float64, which follows a learner's transitions and random numbers."""

    def __init__(self, learner, steps):
        self.learner, self.steps = learner, steps
        self.config = config = SimpleNamespace(**dict(learner.config))
        self.is_dqn, compiled = isinstance(learner, DQNLearner), learner.agent
        template = dqn if self.is_dqn else sac
        self.agent = agent = template.Agent(17, learner.env.actions.outputs, config)
        action = np.array(0) if self.is_dqn else LOW
        self.buffer = template.ReplayBuffer(17, action, learner.total_steps, config)
        if self.is_dqn:
            self.networks = [
                (compiled.network, agent.network, compiled.moments, agent.optimizer),
                (compiled.target_network, agent.target_network, None, None),
            ]
        else:
            self.networks = [
                (compiled.actor, agent.actor, compiled.actor_moments, agent.actor_optimizer)
            ]
            for index, moments in enumerate(compiled.critic_moments):
                self.networks += [
                    (
                        compiled.critics[index],
                        agent.critics[index],
                        moments,
                        agent.critic_optimizer,
                    ),
                    (compiled.target_critics[index], agent.target_critics[index], None, None),
                ]
        for network, module, _, _ in self.networks:
            module.double()
            tensors = list_tensors(network, network.weights)
            module.load_state_dict(dict(zip(module.state_dict(), tensors, strict=True)))

    def follow_step(self):
        """Train both for one step of the environments. Return whether there was an update."""
        learner, config = self.learner, self.config
        learner.train_until(learner.step + 1)
        for observation, action, *outcome in self.steps[-config.n_envs :]:
            action = action - DISCRETE.start if self.is_dqn else scale_to_unit(action)
            self.buffer.add(observation, action, *outcome)
        steps_per_env = len(self.steps) // config.n_envs
        if (
            self.is_dqn
            and steps_per_env % max(config.target_update_interval // config.n_envs, 1) == 0
        ):
            self.agent.update_target()
        is_due = steps_per_env % config.train_frequency == 0
        if has_update := is_due and len(self.steps) > config.learning_starts:
            self._follow_update()
        return has_update

    def assert_same_networks(self):
        for network, module, moments, optimizer in self.networks:
            parameters = list(module.parameters())
            for actual, parameter in zip(
                list_tensors(network, network.weights), parameters, strict=True
            ):
                np.testing.assert_allclose(actual, parameter.detach(), rtol=0, atol=3e-5)
            if optimizer:  # Adam's first moment is an average of the gradients.
                for moment, name in zip(moments, ["exp_avg", "exp_avg_sq"], strict=True):
                    expected = [optimizer.state[parameter][name] for parameter in parameters]
                    assert_close(
                        np.concatenate(list_tensors(network, moment), axis=None),
                        np.concatenate(expected, axis=None),
                    )
        if not self.is_dqn:
            assert self.learner.agent.log_alpha[0, 0] == pytest.approx(
                self.agent.log_alpha.item(), abs=1e-6
            )

    def _follow_update(self):
        learner, buffer, config = self.learner, self.buffer, self.config
        size = config.batch_size
        ages = (buffer.count - 1 - learner.batch.rows) % len(learner.buffer.transitions)
        assert ages.max() < min(buffer.count, buffer.capacity)
        rows, weights = (buffer.count - 1 - ages) % buffer.capacity, np.ones(size)
        if config.prioritized:
            progress = min(1, buffer.count / learner.total_steps)
            weights = buffer.priorities[rows] ** -np.interp(
                progress, [0, 1], [config.priority_beta, 1]
            )
        batch = buffer.get_batch(rows, weights / weights.max())
        batch = batch._make(item.double() if item.is_floating_point() else item for item in batch)
        noise = [] if self.is_dqn else torch.tensor(learner.agent.noise[..., :size]).double().mT
        td_errors = self.agent.update(batch, *noise)
        assert_close(learner.batch.td_errors[:size], td_errors.abs())
        # Priorities amplify the rounding of small errors, so both get the learner's.
        buffer.update_priorities(rows, learner.batch.td_errors[:size].astype(float))


COMMON_SWITCHES = [
    {},
    {"layer_norm": True, "size": 37},
    {"activation": "tanh", "n_layers": 3, "batch_size": 1},
    {"n_layers": 0, "discount": 0.5},
    {"n_step": 3, "n_envs": 3, "buffer_size": 20, "train_frequency": 2},
    {"prioritized": True, "buffer_size": 11},
    {"prioritized": True, "priority_alpha": 1, "priority_beta": 0.1, "n_step": 50, "n_envs": 2},
    {"max_grad_norm": 0.05, "tau": 0.3, "target_update_interval": 2},
    {"size": 130, "batch_size": 131, "max_grad_norm": None},
    {"buffer_size": 1, "n_envs": 2, "n_step": 2},
]
DQN_SWITCHES = [{"double": True, "batch_size": 70}, {"dueling": True}, {"loss": "mse"}]
DQN_SWITCHES += [{"double": True, "dueling": True, "layer_norm": True, "prioritized": True}]
SAC_SWITCHES = [{"entropy": 0.2}, {"entropy": 0}, {"target_entropy": 5}, {"reward_scale": 7}]
TWIN_PARAMETERS = {"size": 64, "batch_size": 21, "learning_rate": 0.002, "learning_starts": 9}


@pytest.mark.parametrize(
    ("actions", "switches"),
    [(DISCRETE, {"target_update_interval": 7} | item) for item in COMMON_SWITCHES + DQN_SWITCHES]
    + [(BOX, item) for item in COMMON_SWITCHES + SAC_SWITCHES],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_gradients_and_updates_equal_the_templates(actions, switches):
    parameters = TWIN_PARAMETERS | {"train_frequency": 1} | switches
    total_steps = 24 * parameters.get("n_envs", 1)
    twin = TemplateTwin(*create_recorded_learner(actions, total_steps, **parameters))
    update_count = 0
    while twin.learner.step < total_steps:
        if twin.follow_step():
            update_count += 1
            if update_count == 1:
                twin.assert_same_networks()
    twin.assert_same_networks()
    assert update_count >= 10

    observation, policy = np.float64(twin.steps[0][0]), twin.learner.get_policy()
    with torch.no_grad():
        if twin.is_dqn:
            expected = twin.agent.network(torch.tensor(observation[None]))
            assert_close(policy.compute_outputs([observation]), expected, 1e-3)
            assert policy(observation) == DISCRETE.start + expected.argmax()
        else:
            expected, _ = twin.agent.sample_actions(torch.tensor(observation[None]), torch.zeros(2))
            assert_close(scale_to_unit(policy(observation)), expected[0], 1e-3)


def test_a_clamped_log_standard_deviation_gets_no_gradient():
    learner, steps = create_recorded_learner(BOX, 12, **TWIN_PARAMETERS | {"learning_starts": 11})
    actor = learner.agent.actor
    biases = get_unpadded_views(actor, actor.weights)[-1]
    biases[2:] = -30, 5
    learner.train_until(12)
    assert len(steps) == 12
    assert biases[2:].tolist() == [-30, 5]
    assert get_unpadded_views(actor, learner.agent.actor_moments[0])[-1][:2].all()


@ACTION_SPACES
def test_a_round_has_gradient_steps_updates_on_different_minibatches(actions):
    """Adam moves a weight by the learning rate at each step, while its gradient keeps its sign."""
    parameters = {"learning_rate": 1e-4, "learning_starts": 20, "train_frequency": 5, "n_envs": 2}
    parameters |= {"gradient_steps": 3, "batch_size": 64, "size": 8}
    learner = create_learner(lambda: Loop(actions, lambda action: 100, True), 50, **parameters)
    network = learner.agent.network if actions == DISCRETE else learner.agent.critics[0]
    biases = get_unpadded_views(network, network.weights)[-1]
    start = biases.mean()
    learner.train_until(29)
    assert biases.mean() - start == pytest.approx(3e-4, rel=0.1)
    rows = learner.batch.rows.copy()
    learner.train_until(50)
    assert biases.mean() - start == pytest.approx(9e-4, rel=0.1)
    assert (rows != learner.batch.rows).any()


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("buffer_size", "step_count"), [(1000, 70), (90, 200)])
def test_transitions_are_sampled_in_proportion_to_priority(prioritized, buffer_size, step_count):
    parameters = {"prioritized": prioritized, "buffer_size": buffer_size, "n_envs": 2, "size": 4}
    parameters |= {"learning_starts": step_count - 8, "train_frequency": 1, "batch_size": 5000}
    learner, steps = create_recorded_learner(DISCRETE, step_count, **parameters)
    twin = TemplateTwin(learner, steps)
    while learner.step < step_count - 2:
        twin.follow_step()
    size = min(buffer_size, step_count)
    newest_first = twin.buffer.priorities[(learner.step - 1 - np.arange(size - 2)) % size]
    priorities = np.array([twin.buffer.max_priority] * 2 + [*newest_first])
    learner.train_until(step_count)
    ages = (step_count - 1 - learner.batch.rows) % len(learner.buffer.transitions)
    counts = np.bincount(ages, minlength=size)
    if prioritized:  # The sampling is stratified.
        np.testing.assert_allclose(counts, 5000 * priorities / priorities.sum(), atol=2)
        assert priorities.max() > 5 * priorities.min()
    else:
        assert len(counts) == size
        assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("terminates", "expected"), [(True, [0, 1, 2]), (False, [2, 3, 4])])
def test_dqn_bootstraps_at_a_time_limit_but_not_at_termination(terminates, expected, n_step):
    """With n steps, the values are the behaviour's for n − 1 steps, so `ep_len` is then 1."""
    parameters = {"discount": 0.5, "ep_len": 4 if n_step == 1 else 1, "n_step": n_step, "size": 16}
    parameters |= {"learning_rate": 0.003, "target_update_interval": 100, "final_epsilon": 1}
    learner = create_learner(
        lambda: Loop(DISCRETE, lambda action: action + 1, terminates), 3000, **parameters
    )
    learner.train_iteration()
    np.testing.assert_allclose(learner.get_policy().compute_outputs([[1]])[0], expected, atol=0.02)


@pytest.mark.parametrize(("terminates", "expected"), [(True, 1), (False, 2)])
def test_sac_bootstraps_at_a_time_limit_but_not_at_termination(terminates, expected):
    parameters = {"discount": 0.5, "ep_len": 4, "n_step": 3, "entropy": 0, "tau": 0.1}
    parameters |= {"learning_rate": 0.003, "size": 16, "batch_size": 32}
    learner = create_learner(lambda: Loop(BOX, lambda action: 1, terminates), 1000, 2, **parameters)
    learner.train_iteration()
    assert learner.train_iteration()[0]["MeanQ"] == pytest.approx(expected, abs=0.02)


def test_sac_finds_the_best_action_and_reaches_the_target_entropy():
    best = np.array([2, 0.1])

    def get_reward(action):
        return -np.sum((scale_to_unit(action) - scale_to_unit(best)) ** 2)

    parameters = {"learning_rate": 0.01, "size": 32, "batch_size": 64, "target_entropy": -1.5}
    learner = create_learner(lambda: Loop(BOX, get_reward, True), 2400, 3, **parameters)
    columns, _ = [learner.train_iteration() for _ in range(3)][-1]
    assert columns["Entropy"] == pytest.approx(-1.5, abs=0.2)
    np.testing.assert_allclose(
        scale_to_unit(learner.get_policy()([1])), scale_to_unit(best), atol=0.1
    )


def test_exploration_is_random_at_first_and_then_follows_the_linear_schedule():
    parameters = {"learning_starts": 1000, "train_frequency": 10**6, "n_envs": 100}
    parameters |= {"initial_epsilon": 0.8, "final_epsilon": 0.2, "exploration_fraction": 0.6}
    learner, steps = create_recorded_learner(DISCRETE, 5000, **parameters)
    learner.train_iteration()
    greedy = learner.get_policy().compute_outputs([step[0] for step in steps]).argmax(axis=1)
    differs = greedy + DISCRETE.start != [step[1] for step in steps]
    epsilons = differs.reshape(5, 1000).mean(axis=1) * 3 / 2
    np.testing.assert_allclose(epsilons, [1, 0.51, 0.31, 0.2, 0.2], atol=0.07)


def test_sac_acts_uniformly_at_first_and_then_as_its_stored_policy_samples():
    taken = []
    parameters = {"learning_starts": 1000, "train_frequency": 10**6, "n_envs": 100, "size": 8}
    learner = create_learner(
        lambda: Loop(BOX, lambda action: taken.append(action) or 0, True), 2000, **parameters
    )
    actor = learner.agent.actor
    get_unpadded_views(actor, actor.weights)[-1][:] = 0.5, -1, -1, 0
    learner.train_iteration()
    policy, rng = learner.get_policy(), np.random.default_rng(0)
    sampled = np.array([policy([1], rng) for _ in range(1000)])
    for column, actions in enumerate(np.array(taken).T):
        assert (
            stats.kstest(actions[:1000], "uniform", (LOW[column], (HIGH - LOW)[column])).pvalue
            > 1e-4
        )
        assert stats.ks_2samp(actions[1000:], sampled[:, column]).pvalue > 1e-4


def test_weights_and_noise_have_pytorchs_distributions():
    learner = create_learner("Pendulum-v1", 1, learning_starts=0, batch_size=2000)
    agent = learner.agent
    for network in (agent.actor, *agent.critics):
        views = get_unpadded_views(network, network.weights)
        for matrix, biases in zip(views[::2], views[1::2], strict=True):
            scaled = np.concatenate([matrix, biases], axis=None) * math.sqrt(len(matrix))
            assert stats.kstest(scaled, "uniform", (-1, 2)).pvalue > 1e-4
    assert (agent.critics[0].weights != agent.critics[1].weights).any()
    learner.train_iteration()
    assert stats.kstest(agent.noise.ravel(), "norm").pvalue > 1e-4
    assert len(np.unique(agent.noise)) > 3990


@ACTION_SPACES
def test_rows_summarize_the_episodes_that_ended_in_them(actions):
    learner, steps = create_recorded_learner(actions, 295, row_count=7, n_envs=2, size=8)
    rows = [learner.train_iteration()[0] for _ in range(7)]
    row_ends = np.cumsum([row["TimestepsThisBatch"] for row in rows])
    assert row_ends.tolist() == [44, 86, 128, 170, 212, 254, 296]
    table = pd.DataFrame(
        [(index, index % 2, step[2], step[4] or step[5]) for index, step in enumerate(steps)],
        columns=["index", "env", "reward", "ended"],
    )
    table["episode"] = table.groupby("env")["ended"].cumsum() - table["ended"]
    episodes = table.groupby(["env", "episode"]).agg(
        end=("index", "max"),
        total=("reward", "sum"),
        length=("reward", "size"),
        ended=("ended", "any"),
    )
    episodes = episodes[episodes["ended"]]
    for row_index, group in episodes.groupby(np.searchsorted(row_ends, episodes["end"], "right")):
        returns, lengths = group["total"].to_numpy(), group["length"].to_numpy()
        expected = [
            returns.mean(),
            returns.std(),
            returns.max(),
            returns.min(),
            lengths.mean(),
            lengths.std(),
        ]
        assert list(rows[row_index].values())[:6] == pytest.approx(expected)
    assert [math.isnan(row["ValueLoss"]) for row in rows] == [True] * 2 + [False] * 5


def train_to_end(env, interruptions, parameters):
    """Return the rows and the final state of a run that is resumed at each of `interruptions`."""
    learner, rows = create_learner(env, 240, 5, **parameters), []
    for step in sorted(interruptions):
        while learner.next_row_step < step:
            rows.append(learner.train_iteration())
        learner.train_until(step)
        state = {name: array.copy() for name, array in learner.get_state().items()}
        learner = create_learner(env, 240, 5, **parameters)
        learner.load_state(state)
    rows += [learner.train_iteration() for _ in range(5 - len(rows))]
    return rows, learner.get_state()


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Pendulum-v1",
        "FrozenLake-v1",
        "rlsweep/CourseLander-v0",
        pytest.param("Hopper-v5", marks=pytest.mark.slow),
        pytest.param("LunarLanderContinuous-v3", marks=pytest.mark.slow),
    ],
)
@settings(max_examples=6)
@given(
    st.sets(st.integers(0, 240), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {
            "n_envs": st.integers(1, 3),
            "buffer_size": st.sampled_from([7, 100, 1000]),
            "prioritized": st.booleans(),
            "n_step": st.integers(1, 4),
            "layer_norm": st.booleans(),
        }
    ),
)
def test_a_run_resumes_bit_for_bit_at_any_step(env, interruptions, parameters):
    parameters = parameters | {"ep_len": 23, "learning_starts": 10, "target_update_interval": 30}
    parameters |= {"size": 70, "batch_size": 13, "gradient_steps": 2, "train_frequency": 3}
    np.testing.assert_equal(
        train_to_end(env, interruptions, parameters), train_to_end(env, [], parameters)
    )


def test_an_episode_that_cannot_be_replayed_ends_as_if_truncated():
    offsets = iter(range(100))

    def create_env():
        offset = np.float32(next(offsets))
        walk = RecordingWalk(DISCRETE, [])
        return gym.wrappers.TransformObservation(walk, lambda position: position + offset, None)

    learner, resumed = (
        create_learner(create_env, 200, batch_size=500, learning_starts=0) for _ in range(2)
    )
    learner.train_until(20)
    while not learner.get_state()["episode_lengths"][0]:
        learner.train_until(learner.step + 1)
    resumed.load_state(learner.get_state())
    resumed.train_until(learner.step + 8)
    [sample, *_] = np.flatnonzero(resumed.batch.rows == learner.step - 1)
    expected = learner.get_state()["episode_observations"][0]
    np.testing.assert_array_equal(resumed.batch.next_observations[sample, :17], expected)


def test_a_checkpoint_holds_each_observation_once_without_a_copy():
    learner = create_learner("Acrobot-v1", 10**7, size=4, train_frequency=1000)
    learner.train_until(20_000)
    state = learner.get_state()
    assert sum(array.nbytes for array in state.values()) < 20_000 * 4 * (6 + 5)
    assert np.shares_memory(state["buffer_transitions"], learner.buffer.transitions)


@ACTION_SPACES
@pytest.mark.parametrize(("reward", "learning_rate"), [(math.nan, 0.001), (1, 1e30)])
def test_a_run_stops_when_it_diverges(actions, reward, learning_rate):
    parameters = {"learning_rate": learning_rate, "target_update_interval": 1, "size": 8}
    learner = create_learner(
        lambda: Loop(actions, lambda action: reward, False), 1000, **parameters
    )
    columns, diverged = learner.train_iteration()
    assert diverged
    assert columns["TimestepsThisBatch"] < 200
