"""Each use of W&B's private interface, against what W&B's own code does."""

import json
import subprocess
import sys

import pytest

from .offline_reader import read_run

# W&B keeps global state, so it stays out of the tests' own process.
PRELUDE = """
import json, math, pathlib, numpy as np, pandas as pd, wandb
from ray_experiments.integrations.wandb import internals, writers
from ray_experiments.integrations.wandb.entries import Entry
from ray_experiments.integrations.wandb.writers import SETTINGS
output = {}
"""

COMPARE_TABLES = """
rows = [["TD", 1, None, True], ["=é<b>", 2, 0.1 + 0.2, False], ["x", 3, None, True]]
frame = pd.DataFrame(rows, columns=["name", "count", "score", "flag"])
frame.loc[2, "score"] = np.inf
writers.MAX_ROWS = 2
output["pages"] = {name: len(page) for name, page in writers.paginate_table("t", frame).items()}
ways = {"ours": internals.FastTable("t", frame), "theirs": wandb.Table(list(frame), rows)}
for way, table in ways.items():
    with wandb.init(mode="offline", settings=SETTINGS) as run:
        run.log({"t": table})
        summary = dict(run.summary["t"])
    entry = table._artifact_target.artifact.manifest.entries["t.table.json"]
    output[way] = {
        "file": json.loads(pathlib.Path(run.dir, summary["path"]).read_bytes()),
        "artifact": json.loads(pathlib.Path(entry.local_path).read_bytes()),
        "summary": [sorted(summary), summary["nrows"], summary["artifact_path"].split("/")[-1]],
    }
"""

# The long text and the many rows make records cross the file's blocks at many offsets.
COMPARE_RUN_FILES = """
config = {"optim.lr": 1e-3, "net": [64, 64], "none": None, "limit": math.inf, "é": "x" * 70_000}
history = {
    "step": list(range(1500)),
    "charts/a.b": [math.nan if i % 3 else i / 7 for i in range(1500)],
    "é <b>": [-math.inf, *map(float, range(1499))],
}
summary = {"auc": -math.inf, "diverged": True}
entry = Entry("0123abcd", "1", "a name", "a group", "run", config, summary, history)
pathlib.Path("ours.wandb").write_bytes(internals.encode_offline_run(entry, "a-project"))
names = {"name": entry.name, "group": entry.group, "job_type": entry.job_type, "id": entry.key}
names["project"] = "a-project"
with wandb.init(mode="offline", config=config, settings=SETTINGS, **names) as run:
    for row in entry.iterate_rows():
        run.log(row)
    run.summary.update(summary)
output["theirs"] = run.settings.sync_file
output["unknown settings"] = list(SETTINGS.keys() - wandb.Settings.model_fields.keys())
"""

REFUSED_UPLOAD = """
with wandb.init(project="p", mode="online", settings=SETTINGS) as run:
    run.log({"t": wandb.Table(["a"], [[1]])})
output["cause"] = internals.find_upload_error(run)
"""

RESPONSE_TIMEOUT = """
try:
    wandb.Api(timeout=1)
except wandb.errors.AuthenticationError as error:
    output["no answer"] = internals.is_response_timeout(error)
"""


@pytest.fixture
def run_script(tmp_path):
    def run(script):
        command = [sys.executable, "-c", f"{PRELUDE}{script}\nprint(json.dumps(output))"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    return run


def test_a_fast_table_gives_the_files_of_wandbs_own(run_script):
    output = run_script(COMPARE_TABLES)
    assert output["ours"] == output["theirs"]
    assert output["ours"]["file"]["data"][1] == ["=é<b>", 2, 0.1 + 0.2, False]
    assert output["pages"] == {"t": 2, "t_2": 1}


def test_an_offline_run_file_reads_like_wandbs_own(run_script, tmp_path):
    output = run_script(COMPARE_RUN_FILES)
    ours, theirs = read_run(tmp_path / "ours.wandb"), read_run(tmp_path / output["theirs"])

    def drop_timestamps(values):
        return {name: x for name, x in values.items() if name == "_step" or name[0] != "_"}

    assert len(ours.history) == 1500
    assert list(map(drop_timestamps, ours.history)) == list(map(drop_timestamps, theirs.history))
    assert drop_timestamps(ours.summary) == drop_timestamps(theirs.summary)
    assert (ours.config, ours.exit_code) == (theirs.config, theirs.exit_code)
    for field in ("run_id", "project", "display_name", "run_group", "job_type"):
        assert ours.fields[field] == theirs.fields[field]
    assert ours.oldest_reader == theirs.oldest_reader

    assert not output["unknown settings"]
    assert not {"environment", "stats"} & set(theirs.lines["records"])


@pytest.mark.slow
@pytest.mark.parametrize(("status", "cause"), [(None, None), (403, "HTTP 403")])
def test_a_refused_upload_is_found_in_wandbs_log(run_script, server, status, cause):
    server.fault = lambda operation: status if operation == "files" else None
    assert run_script(REFUSED_UPLOAD)["cause"] == cause


@pytest.mark.slow
@pytest.mark.parametrize(("status", "no_answer"), [(429, True), (401, False)])
def test_a_silent_server_is_told_from_a_wrong_key(run_script, server, status, no_answer):
    server.fault = lambda operation: status
    assert run_script(RESPONSE_TIMEOUT)["no answer"] == no_answer
