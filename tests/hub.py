"""A Hugging Face Hub on loopback, with one repository. It sends readers of large files on to a second host."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from posixpath import dirname
from urllib.parse import unquote, urlsplit

import pytest

NAME = "owner/name"
LARGE_BYTES = 100_000


@dataclass
class Hub:
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    token: str | None = None  # With one, the repository is private.
    gated: bool = False
    signature: int = 0  # Raising it makes the addresses that were handed out run out.
    before: object = lambda target: None  # Called with each request. May give a status to answer with.
    reset: int = 0  # Seconds until the rate limit ends.
    requests: list = field(default_factory=list)  # Each one's target, and its Authorization header.

    def push(self, files, branch="main"):
        """Adds or replaces files, and gives the commit."""
        content = self.commits.get(self.branches.get(branch), {})
        commit = self.branches[branch] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = content | {name: text.encode() for name, text in files.items()}
        return commit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((unquote(path), self.headers.get("Authorization")))
        if status := hub.before(path):
            return self._answer(status, b"", {"RateLimit": f'"resolvers";r=0;t={hub.reset}'} if status == 429 else {})
        if match := re.fullmatch(r"/cdn/(\d+)/(\w+)/(.*)", path):
            if int(match[1]) != hub.signature:
                return self._answer(403)
            return self._send(hub.commits[match[2]][unquote(match[3])], {})
        match = re.fullmatch(rf"(?:/api)?(?:/datasets|/models)?/{NAME}(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match or (hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}"):
            return self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        revision, name = unquote(match[2] or "main"), unquote(match[3] or "")
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if match[1] == "tree" and (entries := _tree(files, name, "recursive=true" in self.path.lower())):
            return self._answer(200, json.dumps(entries).encode())
        if match[1] in (None, "revision"):
            about = {"id": NAME, "sha": commit, "gated": hub.gated, "siblings": [{"rfilename": n} for n in files]}
            return self._answer(200, json.dumps(about).encode())
        if match[1] != "resolve" or name not in files:
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        about = {"X-Repo-Commit": commit, "ETag": _blob_id(files[name])}
        if len(files[name]) < LARGE_BYTES:
            return self._send(files[name], about)
        digest = hashlib.sha256(files[name]).hexdigest()
        about |= {"X-Linked-Size": str(len(files[name])), "X-Linked-Etag": f'"{digest}"', "X-Xet-Hash": digest}
        if self.headers.get("Accept") == "application/vnd.xet-fileinfo+json":  # Large files are in Xet.
            return self._answer(200, json.dumps({"hash": digest, "size": len(files[name])}).encode(), about)
        place = f"{self.server.cdn}/cdn/{hub.signature}/{commit}/{match[3]}?Signature=signed"
        return self._answer(302, b"", about | {"Location": place})

    do_GET = do_HEAD = respond

    def _send(self, content, headers):
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._answer(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self._answer(200, content, headers)

    def _answer(self, status, data=b"", headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _tree(files, folder, recursive):
    entries = {name: {"type": "file", "size": len(data), "oid": _blob_id(data)} for name, data in files.items()}
    for name in files:
        while name := dirname(name):
            entries[name] = {"type": "directory", "size": 0, "oid": "0" * 40}
    below = {name: entry for name, entry in entries.items() if not folder or name.startswith(f"{folder}/")}
    return [{"path": name, **entry} for name, entry in below.items() if recursive or dirname(name) == folder]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import HfFileSystem, constants, hf_api

    hub = Hub()
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
    endpoint, cdn = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server in servers:
        server.hub, server.cdn = hub, cdn
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    HfFileSystem.clear_instance_cache()
    yield hub
    HfFileSystem.clear_instance_cache()
    for server in servers:
        server.shutdown()
        server.server_close()
