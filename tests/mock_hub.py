"""A Hub of data sets on loopback, for the real `datasets` and `huggingface_hub` clients.

    with MockHub(tmp_path) as hub:
        hub.add("org/name", {"train.jsonl": b'{"text": "hello"}\\n'})
        hub.fail("train.jsonl", "drop", 429)

Inside the block the clients of this process, and of the processes that it starts, talk to the mock alone.
"""

import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


@dataclass
class _Repository:
    token: str | None
    revisions: dict[str, str] = field(default_factory=dict)
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)


class MockHub:
    def __init__(self, home: Path):
        self.home = home
        self.repositories: dict[str, _Repository] = {}
        self.faults: dict[str, list[int | str]] = {}
        self.served: list[tuple[str, int]] = []
        """The name and the number of bytes of each file download."""
        self.waits: list[float] = []
        """The seconds that the clients would have slept before each retry."""
        self.honours_ranges = True
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._patch = pytest.MonkeyPatch()

    def add(self, name: str, files: dict[str, bytes], *, revision="main", token: str | None = None) -> str:
        """Commit these files and return the commit. With a token, the repository is gated."""
        repository = self.repositories.setdefault(name, _Repository(token))
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        repository.commits[commit] = files
        repository.revisions.update({revision: commit, commit: commit})
        return commit

    def fail(self, path_part: str, *faults: int | str) -> None:
        """Answer the next requests whose path holds `path_part` with these statuses, or "drop" midway."""
        self.faults[path_part] = list(faults)

    def stop(self) -> None:
        """Refuse connections from now on."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> "MockHub":
        import datasets
        from huggingface_hub import HfFileSystem, constants, hf_api

        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        patch, resolve = self._patch, "/{repo_id}/resolve/{revision}/"
        patch.delenv("HF_TOKEN", raising=False)
        patch.setenv("HF_ENDPOINT", self.url)
        patch.setenv("HF_HOME", str(self.home))
        patch.setenv("NO_PROXY", "127.0.0.1")
        # The clients read those variables once, on import.
        patch.setattr(constants, "ENDPOINT", self.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + resolve + "{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(self.home / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(self.home / "token"))
        patch.setattr(hf_api.api, "endpoint", self.url)
        patch.setattr(datasets.config, "HF_ENDPOINT", self.url)
        patch.setattr(datasets.config, "HUB_DATASETS_URL", self.url + "/datasets" + resolve + "{path}")
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", self.home / "datasets")
        clock = SimpleNamespace(**vars(time) | {"sleep": self.waits.append})
        patch.setattr("huggingface_hub.utils._http.time", clock)
        patch.setattr("kilnlm.data.readers.hf_datasets.time", clock)
        HfFileSystem.clear_instance_cache()
        return self

    def __exit__(self, *_) -> None:
        self._patch.undo()
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        fault = next((left.pop(0) for part, left in hub.faults.items() if left and part in url.path), None)
        if isinstance(fault, int):
            status, headers, body = fault, {"Retry-After": "0"}, b""
        else:
            status, headers, body = self._answer(hub, url)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        if fault == "drop" and self.command == "HEAD":
            return
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_POST = do_GET

    def _answer(self, hub, url):
        route = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not route or not (repository := hub.repositories.get(route[1])):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name, verb, path = route[1], route[2], unquote(route[4] or "")
        if not (commit := repository.revisions.get(unquote(route[3] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = repository.commits[commit]
        missing = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if verb == "resolve":
            # As on the real Hub, a gated repository shows its card and its file names to all.
            sent = self.headers.get("Authorization")
            if repository.token and path != "README.md" and sent != f"Bearer {repository.token}":
                return 403 if sent else 401, {"X-Error-Code": "GatedRepo"}, b""
            return self._file(hub, path, files[path], commit) if path in files else missing
        entries = _entries(files)
        if verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return _json([entry for entry in entries if entry["path"] in asked])
        if verb == "tree":
            deep = "recursive=true" in url.query.lower()
            below = [
                entry
                for entry in entries
                if PurePosixPath(path) in PurePosixPath(entry["path"]).parents[: None if deep else 1]
            ]
            return _json(below) if below or not path else missing
        return _json({"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})

    def _file(self, hub, path, data, commit):
        status, headers = 200, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, data[start:stop]
        if self.command == "GET":
            hub.served.append((path, len(data)))
        return status, headers, data


def _entries(files):
    folders = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    return [{"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in files.items()
    ]


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()
