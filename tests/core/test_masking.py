"""Nothing that is meant for sharing holds a credential or a private directory."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import load
from ray_experiments.core.masking import mask_quoted_credentials, mask_value

SECRET = "hunter2hunter2"
PLAIN_SECRET = "opensesame"  # Only its context marks it as a credential.
STUDY = {"task": "collision", "runs": 2, "steps": 50, "algorithms": ["TD"]}


@pytest.mark.parametrize(
    "value",
    [
        {"token": SECRET},
        {"login": {"dbPassword": SECRET}},
        {"HF_TOKEN": [SECRET]},
        {"api-key": SECRET},
        {"aws_secret_access_key": SECRET},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        f"git+https://me:{SECRET}@example.org/repo.git",
        f"pkg @ https://{SECRET}@example.org/pkg.whl",
        f"https://example.org/pkg.whl?private_token={SECRET}&x=1",
        f"python train.py --api-key {SECRET} --lr 1",
        f"python train.py --password='{SECRET} x'",
        f"env_kwargs.token={SECRET}",
        f'env_kwargs={{"size": 2, "token": "{SECRET}"}}',
        f"/home/{SECRET}/data/x.npy",
        f"python /home/{SECRET}/train.py --data=/home/{SECRET}/data",
        f"pkg @ file:///home/{SECRET}/pkg",
    ],
)
def test_credentials_and_private_directories_are_masked(value):
    assert SECRET not in str(mask_value(value))


@pytest.mark.parametrize(
    "value",
    [
        ["python", "train.py", "--api-key", PLAIN_SECRET],
        f"commands={{A: [python, train.py, --api-key, {PLAIN_SECRET}]}}",
        f'["--password", "{PLAIN_SECRET}"]',
        {"OPENAI_KEY": PLAIN_SECRET},
        {"ACME_KEY": PLAIN_SECRET},
        f"env ACME_KEY={PLAIN_SECRET} python train.py",
        f"--password '{'x ' * 200}{PLAIN_SECRET}'",
        {"accesskey": PLAIN_SECRET},
        {"secretkey": PLAIN_SECRET},
        {"APIKey": PLAIN_SECRET},
        f"curl -H 'Authorization: Basic {PLAIN_SECRET}'",
        f"[Authorization, Basic {PLAIN_SECRET}]",
        {"headers": [["Authorization", f"Bearer {PLAIN_SECRET}"]]},
        {"headers": [["X-Api-Key", PLAIN_SECRET]]},
        {"header": f"Bearer {PLAIN_SECRET}"},
        f"https://example.org/v1?key={PLAIN_SECRET}",
        f"https://example.org/v1?a=1&sig={PLAIN_SECRET}",
        f"https://me:a/{PLAIN_SECRET}@example.org/x",
        f"postgres://me:12/b@c/{PLAIN_SECRET}@example.org/x",
        f"Trained with token={PLAIN_SECRET}.",
        {"model": f"sk-{PLAIN_SECRET * 3}"},
        {"key": f"{PLAIN_SECRET}0123456789"},
    ],
)
def test_a_credential_is_recognised_by_its_context(value):
    assert PLAIN_SECRET not in str(mask_value(value))


@pytest.mark.parametrize(
    "value",
    [
        {"sort_key": "return", "OBS_KEY": "pixels", "rng_key": 3, "monkey": "a", "KEY": "b"},
        {"pad_token": "<pad>", "token_dim": 64, "unit": ["token", "char"], "cookie_reward": 1},
        ["python", "train.py", "--key", "obs", "--token", "{token}", "--auth", "--lr", "1"],
        "key = jax.random.key(0); key, subkey = split(key)",
        "python train.py --sort-key return --max-tokens 5 key=3",
        "git+https://example.org:8443/me/repo.git@v1",
        {"max_tokens": 3, "key": "a", "use_token": True, "author": "me"},
        "python dqn.py --seed {seed} --token {token} {flags}",
        "git+https://example.org/me/repo.git@v1",
        "rlsweep/CourseLander-v0",
        "charts/episodic_return",
        "1/64",
    ],
)
def test_other_values_are_unchanged(value):
    assert mask_value(value) == value


FRAGMENTS = ["token", "--api-key", "Bearer", "Authorization", "?key", "://", *"=:, /@ax\"'"]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_a_named_credential_is_masked_before_any_text(text):
    assert PLAIN_SECRET not in mask_value(f"--api-key {PLAIN_SECRET} {text}")


@given(st.text())
def test_masking_is_idempotent(text):
    assert mask_value(mask_value(text)) == mask_value(text)


def test_a_credential_that_a_message_quotes_without_its_name_is_masked():
    context = [{"api_key": "first-1"}, ["--token", "second-2"], "https://x.org/?key=third-3"]
    context.append({"sort_key": "reward", "PWD": "/a/project"})
    message = "rejected first-1, second-2 and third-3 for reward in /a/project"
    expected = "rejected ***, *** and *** for reward in project"
    assert mask_quoted_credentials(message, context) == expected


def test_only_rlsweeps_own_command_line_is_recorded(stored, rlsweep, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py", "--wandb-login", SECRET])
    directory = stored(STUDY, figures=True).folder
    for path in directory.rglob("*"):
        assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path
    rlsweep("td", "-ns", 50, "--out", tmp_path / "out", "--no-figures", "--wandb", "off")
    assert load("out").plan.command == "rlsweep td -ns 50 --out out --no-figures --wandb off"


def test_exports_and_the_shared_study_have_no_credential(stored, rlsweep, tmp_path):
    (tmp_path / "agent.py").write_text("def agent(run, **parameters):\n    return 1.0\n")
    parameters = {
        "OPENAI_KEY": [f"{PLAIN_SECRET}-a", f"{PLAIN_SECRET}-b"],
        "url": f"https://example.org/?key={PLAIN_SECRET}",
        "argv": [["--api-key", PLAIN_SECRET]],
        "sort_key": "reward",
    }
    study = {"functions": {"agent": "agent.py"}, "algorithms": {"agent": parameters}}
    results = stored(study | {"description": f"token={PLAIN_SECRET}"})
    assert PLAIN_SECRET not in results.plan.model_dump_json(include={"study", "description"})
    assert results.instances["OPENAI_KEY"].tolist() == ["***", "*** #2"]
    for flags in ([], ["--runs"], ["--curves"], ["--latex"]):
        exported = rlsweep("export", results.folder, *flags)
        assert exported.status == 0 and PLAIN_SECRET not in exported.out
    assert "reward" in rlsweep("export", results.folder).out


def test_the_report_has_relative_paths_and_no_credentials(stored, tmp_path):
    (home := tmp_path / SECRET).mkdir()
    np.save(home / "x.npy", np.eye(8))
    config = {"features": str(home / "x.npy"), "pip": f"git+https://me:{SECRET}@example.org/r.git"}
    results = stored(STUDY | config, home / "results", figures=True)
    assert SECRET not in (results.folder / "report.html").read_text()
    assert results.plan.study["features"] == "x.npy"
    assert list(results.plan.sources) == ["x.npy"]
