"""The stand-in's HTTP side, with sign-in, counters and faults on demand."""

import gzip
import json
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.server import listening
from tests.support.stand_in import evaluator
from tests.support.stand_in.rasters import EvaluationError

PROJECT, TOKEN = "test-project", "ya29.stand-in-token"
VALUE, PIXELS, ASSETS = "value:compute", "image:computePixels", "listAssets"
ASSETS_PER_PAGE, CHUNK_BYTES = 2, 1 << 16
BUSY = (429, "Too Many Requests: Request was rejected because the concurrency limit was exceeded.")
# As a user past the monthly quota reported it.
RESTRICTED = (
    429,
    "Too Many Requests: Exceeded Earth Engine concurrency limit. Your project is in Restricted "
    "Mode.",
)
BROKEN = (500, "An internal error has occurred.")
TIMED_OUT = (400, "Computation timed out.")
CUT, JUNK, TRICKLE = "cut body", "junk", "trickle"


@dataclass
class StandIn:
    assets: dict
    url: str = ""
    key_file: Path | None = None
    registered: bool = True
    latency: float = 0
    slots: int | None = None  # a request beyond so many is refused at once
    # Given a request's kind and body, it returns None or one of the faults above.
    fault: Callable = lambda kind, body: None
    # If set, a request that was evaluated before is answered from here.
    replies: dict | None = None
    requests: list = field(default_factory=list)  # each one's kind, body and fault
    open_requests: int = 0
    max_open_requests: int = 0

    def connection(self, **changes):
        """As `machine.earth_engine` takes it."""
        defaults = {"url": self.url, "project": PROJECT, "key_file": str(self.key_file)}
        return defaults | {"pause_seconds": 0, "requests": 4, "shards": 2} | changes

    def count(self, kind=None):
        return sum(kind in (None, asked) for asked, _, _ in self.requests)

    def answer(self, kind, body):
        if self.replies is None:
            return self._evaluated(kind, json.loads(body))
        if body not in self.replies:
            self.replies[body] = self._evaluated(kind, json.loads(body))
        return self.replies[body]

    def _evaluated(self, kind, request):
        if kind == PIXELS:
            return evaluator.pixels(request, self.assets)
        if kind == VALUE:
            result = evaluator.evaluate(request["expression"], self.assets)
            return json.dumps({"result": evaluator.as_json(result)}).encode()
        names = sorted(name for name in self.assets if name.startswith(request["folder"] + "/"))
        if not names:
            raise EvaluationError(f"Asset '{request['folder']}' not found.")
        start = int(request["token"])
        page = {"assets": [{"name": name} for name in names[start : start + ASSETS_PER_PAGE]]}
        if start + ASSETS_PER_PAGE < len(names):
            page["nextPageToken"] = str(start + ASSETS_PER_PAGE)
        return json.dumps(page).encode()


def _method(name, verb, path, owner="project", **query):
    parameters = {owner: {"location": "path", "required": True, "type": "string"}}
    parameters |= {key: {"location": "query", "type": kind} for key, kind in query.items()}
    described = {"id": name, "httpMethod": verb, "path": path, "parameters": parameters}
    body = {"request": {"$ref": "Any"}} if verb == "POST" else {}
    return {"methods": {name: described | body | {"response": {"$ref": "Any"}}}}


_PAGED = {"pageSize": "integer", "pageToken": "string", "view": "string"}
DISCOVERY = {
    "rootUrl": "http://127.0.0.1/",
    "servicePath": "",
    "parameters": {"prettyPrint": {"location": "query", "type": "boolean"}},
    "schemas": {"Any": {"type": "object", "properties": {"nextPageToken": {"type": "string"}}}},
    "resources": {
        "projects": {
            "resources": {
                "algorithms": _method("list", "GET", "v1/{+parent}/algorithms", "parent"),
                "value": _method("compute", "POST", "v1/{+project}/value:compute"),
                "image": _method("computePixels", "POST", "v1/{+project}/image:computePixels"),
                "assets": _method(ASSETS, "GET", "v1/{+parent}:listAssets", "parent", **_PAGED),
            }
        }
    },
}


def _gzipped(content):
    """Large replies are only wrapped, which spares the cores that the client needs."""
    return gzip.compress(content, compresslevel=0 if len(content) > 100_000 else 6)


def _in_chunks(content):
    chunks = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))


@cache
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*plain, serialization.NoEncryption()).decode()


@contextmanager
def standing_in(assets, folder):
    """`folder` gets a service account's key, whose tokens this server issues."""
    state, counting = StandIn(assets), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_):
            pass

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            _, _, path, query, _ = urlsplit(self.path)
            if path == "/token":
                self.reply(200, json.dumps({"access_token": TOKEN, "expires_in": 3600}).encode())
            elif path == "/$discovery/rest":
                self.reply(200, json.dumps(DISCOVERY).encode())
            elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
                self.refuse(401, "Request is missing required authentication credential.")
            elif not state.registered:
                self.refuse(403, f"Project {PROJECT} is not registered to use Earth Engine.")
            elif path.endswith("/algorithms"):
                self.reply(200, evaluator.SIGNATURES.read_bytes())
            elif path.endswith(f":{ASSETS}"):
                asked = path.removesuffix(f":{ASSETS}").partition("/assets/")[2]
                (token,) = parse_qs(query).get("pageToken", ["0"])
                self.compute(ASSETS, json.dumps({"folder": asked, "token": token}))
            else:
                self.compute(path.rpartition("/")[2], body)

        do_GET = do_POST

        def compute(self, kind, body):
            with counting:
                is_full = state.slots is not None and state.open_requests >= state.slots
                fault = RESTRICTED if is_full else state.fault(kind, body)
                state.requests.append((kind, body, fault))
                state.open_requests += not is_full
                state.max_open_requests = max(state.max_open_requests, state.open_requests)
            if is_full:
                self.refuse(*RESTRICTED)
                return
            time.sleep(state.latency)
            try:
                content = b"<html>" if fault == JUNK else state.answer(kind, body)
            except EvaluationError as error:
                fault = 400, str(error)
            except Exception:
                fault = 400, f"The stand-in broke: {traceback.format_exc()[-250:]}"
            with counting:
                state.open_requests -= 1
            if isinstance(fault, tuple):
                self.refuse(*fault)
            else:
                self.reply(200, content, fault)

        def refuse(self, status, message):
            self.reply(status, json.dumps({"error": {"code": status, "message": message}}).encode())

        def reply(self, status, content, fault=None):
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Connection", "close")
                self.send_header("Transfer-Encoding", "chunked")
                if "gzip" in self.headers.get("Accept-Encoding", ""):
                    self.send_header("Content-Encoding", "gzip")
                    content = _gzipped(content)
                self.end_headers()
                content = _in_chunks(content)
                while fault == TRICKLE and content:
                    self.wfile.write(content[:1])
                    content = content[1:]
                    time.sleep(0.01)
                self.wfile.write(content[: len(content) // 2] if fault == CUT else content)

    with listening(Handler) as state.url:
        state.key_file = folder / "key.json"
        account = {"client_email": "tests@test-project.invalid", "private_key": private_key()}
        state.key_file.write_text(json.dumps(account | {"token_uri": f"{state.url}/token"}))
        yield state
