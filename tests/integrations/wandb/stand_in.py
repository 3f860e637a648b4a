"""A stand-in for W&B's service, on loopback, that the real client talks to."""

import base64
import gzip
import json
import re
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pandas as pd

KEY = "d00dfeed" * 5
NO_MORE = {"hasNextPage": False, "endCursor": None, "__typename": "PageInfo"}


@dataclass
class Run:
    """A W&B run, as it was received or read back."""

    fields: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    lines: dict = field(default_factory=lambda: defaultdict(list))
    files: dict = field(default_factory=dict)
    exit_code: int | None = None
    oldest_reader: str | None = None

    @property
    def group(self):
        return self.fields.get("groupName") or self.fields["run_group"]

    @property
    def job_type(self):
        return self.fields.get("jobType") or self.fields.get("job_type")

    @property
    def history(self):
        return [json.loads(line) for line in self.lines["wandb-history.jsonl"]]

    @property
    def summary(self):
        return json.loads([*["{}"], *self.lines["wandb-summary.json"]][-1])

    def read_table(self, name):
        # W&B's reader of offline runs flattens the summary.
        path = self.summary.get(f"{name}.path") or self.summary[name]["path"]
        table = json.loads(self.files[path])
        return pd.DataFrame(table["data"], columns=table["columns"])


class Refused(Exception):
    """W&B answers a deleted run's id with HTTP 409, which its client retries."""


class StandIn(ThreadingHTTPServer):
    """Keeps what W&B's client sends. Each GraphQL operation is the method of that name.

    `fault(operation)` may give an HTTP status to response with, "drop" to close the connection, or
    "drop after" to close it once the request has taken effect.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.projects, self.reports, self.tokens, self.artifacts = {}, {}, {}, {}
        self.operations, self.deleted, self.lock = [], set(), threading.Lock()
        self.fault = lambda operation: None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def list_runs(self, job_type=None):
        everything = [run for runs in list(self.projects.values()) for run in list(runs.values())]
        return [run for run in everything if job_type in (None, run.job_type)]

    def append_file_stream(self, path, body):
        _, _, entity, project, name, _ = path.split("/")
        run = self.projects[entity, project][name]
        for file, chunk in (body.get("files") or {}).items():
            run.lines[file][chunk["offset"] :] = chunk["content"]
        if body.get("complete"):
            run.exit_code = body["exitcode"]
        return {"exitcode": None, "limits": {}}

    def upload(self, path, contents):
        _, _, entity, project, name, file = path.split("/", 5)
        if entity:
            self.projects[entity, project][name].files[file] = contents
        else:
            self.artifacts[name][file] = contents

    def Viewer(self, **_):
        teams = {"edges": []}
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": teams}}

    GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self):
        return {"serverInfo": {"features": []}}

    def ArtifactType(self, **_):
        return {"project": None}

    def GetProjects(self, entity, **_):
        nodes = [self._describe_project(*key) for key in self.projects if key[0] == entity]
        return {"models": {"pageInfo": NO_MORE, "edges": [{"node": node} for node in nodes]}}

    def UpsertBucket(self, id=None, **fields):
        fields = {name: value for name, value in fields.items() if value is not None}
        location = json.loads(id) if id else [fields.get("entity") or "me", fields["project"]]
        entity, project, name = location if id else [*location, fields["name"]]
        if (entity, project, name) in self.deleted:
            raise Refused(f"run {name} was previously created and deleted")
        run = self.projects.setdefault((entity, project), {}).setdefault(name, Run())
        run.fields |= fields
        if "config" in fields:
            run.config = {key: item["value"] for key, item in json.loads(fields["config"]).items()}
        return {"upsertBucket": {"bucket": self._run(entity, project, name), "inserted": True}}

    def RunResumeStatus(self, entity, project, name):
        there = name in self.projects.get((entity, project), {})
        bucket = self._run(entity, project, name) if there else None
        return {"model": self._describe_project(entity, project) | {"bucket": bucket}}

    def Runs(self, entity, project, perPage, cursor=None, **_):
        names, start = list(self.projects[entity, project]), int(cursor or 0)
        edges = [
            {"node": self._run(entity, project, name), "cursor": str(position)}
            for position, name in enumerate(names[start : start + perPage], start + 1)
        ]
        page = {"hasNextPage": start + perPage < len(names)}
        return {"project": {"runCount": len(names), "runs": {"edges": edges, "pageInfo": page}}}

    def Run(self, entity, project, name):
        return {"project": {"run": self._run(entity, project, name)}}

    def DeleteRun(self, id, **_):
        entity, project, name = json.loads(id)
        del self.projects[entity, project][name]
        self.deleted.add((entity, project, name))
        return {"deleteRun": {"clientMutationId": None}}

    def CreateRunFiles(self, entity, project, run, files):
        base = f"{self.url}/upload/{entity}/{quote(project)}/{run}"
        listed = [{"name": name, "uploadUrl": f"{base}/{quote(name)}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": listed}}

    def CreateArtifact(self, input):
        self.artifacts[name := f"artifact{len(self.artifacts)}"] = {}
        sequence = {"latestArtifact": None}
        artifact = {"id": name, "state": "PENDING", "artifactSequence": sequence}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, artifactID, **_):
        file = {"id": "f", "uploadUrl": f"{self.url}/upload///{artifactID}/manifest"}
        manifest = {"id": "m", "file": file | {"uploadHeaders": []}}
        return {"createArtifactManifest": {"artifactManifest": manifest}}

    def CreateArtifactFiles(self, input, **_):
        nodes = [
            {
                "uploadUrl": f"{self.url}/upload///{file['artifactID']}/{file['name']}",
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in input["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def ProjectViews(self, entity, project, **_):
        here = self._describe_project(entity, project)
        edges = [{"node": view} for view in self.reports.values() if view["project"] == here]
        return {"project": {"allViews": {"edges": edges, "pageInfo": NO_MORE}}}

    def upsertView(self, id, entityName, projectName, **fields):
        id = id or base64.b64encode(f"View:{len(self.operations)}".encode()).decode()
        self.reports[id] = fields | {
            "id": id,
            "project": self._describe_project(entityName, projectName),
        }
        return {"upsertView": {"view": self.reports[id], "inserted": True}}

    def ViewAccessTokens(self, reportId):
        return {"view": {"accessTokens": self.tokens.get(reportId, [])}}

    def createAccessToken(self, viewId, projects):
        opened = [{"entityName": p["entityName"], "name": p["projectName"]} for p in projects]
        token = {"token": "public-token", "type": "PUBLIC", "projects": opened}
        self.tokens.setdefault(viewId, []).append(token)
        return {"createAccessToken": {"accessToken": token}}

    def _describe_project(self, entity, name):
        project = {"__typename": "Project", "id": name, "name": name, "entityName": entity}
        project |= {"createdAt": "2025-01-01T00:00:00", "isBenchmark": False, "user": None}
        return project | {"entity": {"id": entity, "name": entity}}

    def _run(self, entity, project, name):
        run = self.projects[entity, project][name]
        history = run.lines["wandb-history.jsonl"]
        return {
            "id": json.dumps([entity, project, name]),
            "name": name,
            "displayName": run.fields.get("displayName"),
            "project": self._describe_project(entity, project),
            "state": "running" if run.exit_code is None else "finished",
            "config": run.fields.get("config", "{}"),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, unquote(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        operation = path.split("/")[1]
        if operation == "graphql":
            operation = re.search(r"(?:query|mutation)\s+(\w+)", json.loads(body)["query"])[1]
        with server.lock:
            server.operations.append(operation)
            fault, response = server.fault(operation), {}
            authorised = base64.b64encode(f"api:{KEY}".encode()).decode()
            if operation != "upload" and authorised not in self.headers.get("Authorization", ""):
                fault = 401
            try:
                if fault in (None, "drop after"):
                    response = self.dispatch_request(operation, path, body)
            except Refused as refusal:
                fault, response = 409, {"errors": [{"message": str(refusal)}]}
        if not isinstance(fault, str):
            text = json.dumps(response).encode()
            self.send_response(fault or 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_PUT = do_POST

    def dispatch_request(self, operation, path, body):
        if operation == "upload":
            return self.server.upload(path, body)
        if operation == "files":
            return self.server.append_file_stream(path, json.loads(body))
        method = getattr(self.server, operation, lambda **_: {})
        return {"data": method(**json.loads(body).get("variables") or {})}

    def log_message(self, *_):
        pass
