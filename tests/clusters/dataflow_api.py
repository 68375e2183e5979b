"""A mock of the Dataflow REST API, which reads each request with Google's own message types."""

import contextlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from google.cloud import dataflow

JOB_ID = "2030-01-01_00_00_00-1"
_TENTATIVE = {"tentative": "true"}


@dataclass
class Api:
    endpoint: str
    jobs: list = field(default_factory=list)
    place: tuple = ()  # The project and region of the last request.
    state: str = "RUNNING"
    errors: list = field(default_factory=list)
    counter: int = 0  # Of input bytes.
    refusal: str = ""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, body = self.server.api, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(r"/v1b3/projects/([^/]+)/locations/([^/]+)/jobs(.*)", urlsplit(self.path).path)
        api.place, status = route.groups()[:2], 200
        if api.refusal:
            status, reply = 403, {"error": {"code": 403, "message": api.refusal}}
        else:
            reply = self._reply(api, self.command, route[3].replace(JOB_ID, "ID"), body)
        data = json.dumps(reply).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    @staticmethod
    def _reply(api, method, resource, body):
        match method, resource:
            case "POST", "":
                api.jobs.append(dataflow.Job.from_json(body))
            case "PUT", "/ID":
                api.state = dataflow.Job.from_json(body).requested_state.name.removeprefix("JOB_STATE_")
            case "GET", "/ID/messages":
                return {"jobMessages": [{"messageText": text} for text in api.errors]}
            case "GET", "/ID/metrics":
                step = {"namespace": "tokcore", "step": "Count"}
                names = [{"origin": "user", "name": "input_bytes", "context": step | x} for x in ({}, _TENTATIVE)]
                return {"metrics": [{"name": name, "scalar": api.counter} for name in names]}
            case _:
                assert (method, resource) == ("GET", "/ID")
        return {"id": JOB_ID, "currentState": f"JOB_STATE_{api.state}"}


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.api = Api(f"http://localhost:{server.server_port}")  # Beam speaks plain REST only to this name.
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.api
        finally:
            server.shutdown()
