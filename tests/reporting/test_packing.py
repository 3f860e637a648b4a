"""Which of the user's files a report carries, and what it says about the others."""

import base64
import html
import io
import json
import re
import zipfile
import zlib
from pathlib import Path

import pytest

from ray_experiments.core.packing import Exclusion, StudyFiles, find_exclusion
from ray_experiments.hashing import compute_digest

SECRET = "opensesame"
AGENT = "def agent(run, **parameters):\n    return 1.0\n"
FUNCTION_STUDY = {"functions": {"agent": "agent.py"}, "algorithms": ["agent"]}


@pytest.fixture
def write_files(tmp_path, monkeypatch, rlsweep):
    """Write files relative to the study's directory, which is the working directory."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write


class Report:
    """A page with all of its payloads decoded, and what the terminal said about it."""

    def __init__(self, page, terminal):
        self.terminal = terminal
        self.notices = html.unescape(" ".join(re.findall(r'"notice">(.*?)</p>', page)))
        download = base64.b64decode(re.search(r'octet-stream;base64,(.*?)"', page)[1])
        self.files = {}
        if zipfile.is_zipfile(io.BytesIO(download)):
            archive = zipfile.ZipFile(io.BytesIO(download))
            self.files = {name: archive.read(name) for name in archive.namelist()}
        tables = re.findall(r'"table": ?"(.*?)"', page)
        assert tables
        payloads = [zlib.decompress(base64.b64decode(table)) for table in tables]
        content = b"".join([page.encode(), download, *payloads, *self.files.values()])
        self.text = content.decode(errors="replace")
        self.source_names = {name for name in self.files if not name.endswith(".yaml")}


@pytest.fixture
def make_report(rlsweep, no_figures):
    def make(results):
        ended = rlsweep("report", results.folder)
        assert ended.status == 0, ended.err
        return Report(Path(ended.out.strip()).read_text("utf-8"), ended.err)

    return make


def test_only_source_code_and_listed_files_are_packed(write_files, stored, make_report):
    imports = "import helper, keyed\nopen('credentials.json').read()\nopen('../token').read()\n"
    write_files(
        {
            "agent.py": imports + AGENT,
            "helper.py": "",
            "keyed.py": f"API_KEY = {SECRET!r}",
            "credentials.json": json.dumps([SECRET]),
            "../token": SECRET,
            "maps/maze.txt": "#",
            ".palette": "red",
        }
    )
    report = make_report(stored(FUNCTION_STUDY | {"files": ["maps", ".palette"]}))
    assert SECRET not in report.text
    assert report.source_names == {"agent.py", "helper.py", "maps/maze.txt", ".palette"}
    assert "Packed in the report: .palette, agent.py, helper.py and maps/maze" in report.terminal
    for text in (report.notices, report.terminal):
        assert re.search(r"credentials.json \(.*not source code", text)
        assert re.search(r"keyed.py \(.*contains a credential", text)


def test_a_hidden_file_that_a_command_names_is_not_packed(write_files, stored, make_report):
    write_files({"train.py": "print('{\"return\": 1}')", ".env.prod": SECRET})
    command = ["python", "train.py", ".env.prod", "--api-key", SECRET]
    results = stored({"commands": {"A": command}, "algorithms": ["A"]})
    report = make_report(results)
    assert SECRET not in report.text
    assert report.source_names == {"train.py"}
    assert ".env.prod (left out: hidden" in report.notices
    assert [path.read_text() for path in (results.folder / "sources").iterdir()] == [
        Path("train.py").read_text()
    ]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_unlisted_code_outside_the_directory_is_not_packed(
    write_files, stored, make_report, is_absolute
):
    write_files({"../lib/agent.py": f"import neighbour\n{AGENT}", "../lib/neighbour.py": ""})
    path = Path("../lib/agent.py")
    functions = {"agent": str(path.resolve() if is_absolute else path)}
    report = make_report(stored(FUNCTION_STUDY | {"functions": functions}))
    assert report.source_names == set()
    assert "agent.py and neighbour.py (left out: outside" in report.notices


def test_descriptions_and_parameters_are_masked_in_every_payload(write_files, stored, make_report):
    write_files({"agent.py": AGENT})
    parameters = {"accesskey": [f"{SECRET}-a", f"{SECRET}-b"], "argv": [["--token", SECRET]]}
    study = {
        "description": f"Uses token={SECRET}",
        "descriptions": {"agent": f"Calls https://example.org/?key={SECRET}"},
        "algorithms": {"agent": parameters},
    }
    report = make_report(stored(FUNCTION_STUDY | study))
    assert SECRET not in report.text
    assert "Uses token=***" in report.text


def test_files_in_a_store_of_format_2_are_filtered(write_files, stored, make_report):
    write_files({"agent.py": AGENT, "maze.txt": "#"})
    results = stored(FUNCTION_STUDY | {"files": ["maze.txt"]})
    plan = json.loads((results.folder / "study.json").read_text())
    old_files = {"credentials.json": SECRET, ".env": SECRET, "far.py": f"X = {SECRET!r}"}
    old_files["keyed.py"] = f"TOKEN = {SECRET!r}"
    for name, text in old_files.items():
        plan["sources"][name] = compute_digest(text.encode())
        (results.folder / "sources" / plan["sources"][name]).write_text(text)
    plan["sweeps"][0]["setting"]["code"]["../private/far.py"] = "0"
    plan["study"]["env_kwargs"] = {"OPENAI_KEY": SECRET}
    del plan["excluded_sources"]
    plan |= {"rlsweep_format": 2, "description": f"token={SECRET}"}
    (results.folder / "study.json").write_text(json.dumps(plan))

    report = make_report(results)
    assert SECRET not in report.text
    assert report.source_names == {"agent.py", "maze.txt"}
    assert all(name in report.notices for name in old_files)


def test_the_policy_holds_whatever_a_caller_offers(write_files):
    write_files({"../private/secret.py": "", "conf/a.txt": ""})
    Path("link.py").symlink_to("../private/secret.py")
    files = StudyFiles(Path.cwd())
    files.resolve_path("conf", "files")
    files.resolve_path(Path("../data").resolve(), "files")
    names = ["a.py", "run", "conf/a.txt", "conf/.env", ".git/hook.py", "link.py", "conf/../b.txt"]
    for name in [*names, "../private/secret.py", "../data/x.csv"]:
        files.offer_file(name, b"#!/bin/sh" if name == "run" else b"")
    packed, excluded = files.select_packed({"files": ["conf", "data"]}, max_bytes=100)
    assert packed.keys() == {"a.py", "run", "conf/a.txt", "data/x.csv"}
    assert excluded == {
        "conf/.env": Exclusion.HIDDEN,
        ".git/hook.py": Exclusion.HIDDEN,
        "link.py": Exclusion.OUTSIDE,
        "secret.py": Exclusion.OUTSIDE,
        "b.txt": Exclusion.NOT_SOURCE,
    }


def test_a_listed_outside_directory_keeps_its_path(write_files):
    files = StudyFiles(Path.cwd())
    files.resolve_path("../maze", "files")
    files.offer_file("maze/layout.txt", b"#")
    assert files.select_packed({"files": ["../maze"]}, 100) == ({"../maze/layout.txt": b"#"}, {})


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.py", "self.password: str = 'SECRET'"),
        ("a.py", "user, token = 'me', 'SECRET'"),
        ("a.py", "OPENAI_KEY = 'SECRET'"),
        ("a.py", "ACME_KEY = 'SECRET-1'"),
        ("a.py", "os.environ['WANDB_API_KEY'] = 'SECRET'"),
        ("a.py", "x = os.getenv('HF_TOKEN', 'SECRET')"),
        ("a.py", "token = os.getenv('A') or 'SECRET'"),
        ("a.py", "wandb.login(key='SECRET')"),
        ("a.py", "Client(api_key=\n'SECRET')"),
        ("a.py", "get(url, auth=('me', 'SECRET'))"),
        ("a.py", "def connect(host, password='SECRET'): ..."),
        ("a.py", "parser.add_argument('--token', default='SECRET')"),
        ("a.py", "headers = {'Authorization': 'Basic SECRET'}"),
        ("a.py", "run(['tool', '--api-key', 'SECRET'])"),
        ("a.py", "URL = f'https://me:a/SECRET@example.org/{path}'"),
        ("a.py", "# token = 'SECRET'"),
        ("a.py", "print 'not Python 3'; token = 'SECRET'"),
        ("a.sh", "export WANDB_API_KEY=SECRET"),
        ("listed.json", '{"password": "SECRET"}'),
    ],
)
def test_a_file_with_a_credential_is_excluded(name, source):
    content = source.replace("SECRET", SECRET).encode()
    assert find_exclusion(name, content, ["listed.json"]) == Exclusion.CREDENTIAL


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.py", "key = jax.random.key(0)\nkey, subkey = split(key)"),
        ("a.py", "sort_key, GOAL_KEY, DOOR_KEY = 'episode_return', 'desired_goal', 'yellow'"),
        ("a.py", "generate(max_tokens=512, token=next_token, pad_token='[PAD]')"),
        ("a.py", "api_key = os.environ['OPENAI_API_KEY']\nos.getenv('HF_TOKEN', '')"),
        ("a.py", "TOKEN_FILE = 'secrets/hub'\nCREDENTIALS = 'credentials.json'"),
        ("a.py", "headers = {'Authorization': f'Bearer {token}'}"),
        ("a.py", "def embed(token):\n    '''Args:\n    token: Position in the vocabulary.'''"),
        ("a.py", "parser.add_argument('--token', help='access token')"),
        ("a.sh", 'curl -H "Authorization: Bearer $TOKEN"; export TOKEN=$(cat token.txt)'),
    ],
)
def test_ordinary_code_is_packed(name, source):
    assert find_exclusion(name, source.encode(), []) is None
