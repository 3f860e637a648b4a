"""The advice that the command gives for common mistakes."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("gamma", "Did you mean 'discount'?"),
        ("lr", "Did you mean 'learning_rate'?"),
        ("discuont", "Did you mean 'discount'?"),
        ("spectral_norm", "'spectral_norm'. Choices"),
        ("seed", "`runs: 3`"),
    ],
)
def test_unknown_parameter_gets_relevant_advice(rlsweep, parameter, expected):
    study = f"{{env: CartPole-v1, algorithms: {{PPO: {{{parameter}: [1, 2, 3]}}}}}}"
    Path("study.yaml").write_text(study)
    in_file = rlsweep("run", "study.yaml", "--dry-run")
    overridden = rlsweep("run", "ppo-cartpole", "--set", f"PPO.{parameter}=1", "--dry-run")
    for result in (in_file, overridden):
        assert result.status == 2
        assert expected in result.err


def test_seed_axis_of_a_function_suggests_runs(rlsweep):
    Path("agent.py").write_text("def train(run, *, seed): return seed")
    study = "{functions: {A: 'agent.py:train'}, algorithms: {A: {seed: [1, 2, 3]}}}"
    Path("study.yaml").write_text(study)
    result = rlsweep("run", "study.yaml", "--dry-run")
    assert result.status == 0
    assert result.err.count("`runs: 3`") == 1


def test_plot_skips_files_among_its_directories(rlsweep):
    Path("data/pg/1").mkdir(parents=True)
    Path("data/pg/1/log.txt").write_text("Iteration\tAverageReturn\n0\t1\n1\t2\n")
    Path("data/curve.png").write_bytes(b"")
    result = rlsweep("plot", "data/curve.png", "data/pg")
    assert result.status == 0
    assert "Skipping data/curve.png" in result.err
    assert Path(result.out.splitlines()[0]).exists()
    assert "only files" in rlsweep("plot", "data/curve.png").err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("pg Cartpole-v1", "Did you mean CartPole-v1"),
        ("pg CartPole-v1 -b 0", "batch_size: should be greater than or equal to 1"),
        ("pg CartPole-v1 -lr 1e38", "learning_rate: should be less than or equal to 1e+30"),
        ("pg CartPole-v1 -lr 0,5", "Write one half as 0.5"),
        ("pg CartPole-v1 --gae_lambda 0.9", "needs nn_baseline"),
        ("pg CartPole-v1 -n 5 --total_steps 5", "not both"),
        ("pg CartPole-v1 -na", "no flag -na. Advantages are normalised by default"),
        ("pg CartPole-v1 -eb 400", "no flag -eb"),
        ("pg CartPole-v1 -blr 0.01", "no flag -blr. The baseline shares the policy's rate"),
        ("pg CartPole-v1 -rgt", "no flag -rgt. Did you mean -rtg"),
        ("pg --env_name CartPole-v1", "no flag --env_name"),
        ("run collision --engine inline --address auto", "takes no address"),
        ("td --zeta 0.5", "zeta"),
        ("td -t EightStateCollision -e FourRoomGridWorld", "does not run in"),
        ("td --rerun maybe", "true or false"),
        ("run collision --cpus 0", "at least 1"),
        ("run colision", "Did you mean 'collision'"),
        ("show nowhere", "holds no results"),
    ],
)
def test_bad_flags_exit_2(command_line, message, rlsweep):
    result = rlsweep(*command_line.split())
    assert result.status == 2
    assert message in result.err
