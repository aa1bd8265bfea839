"""A file server on loopback, with ranges, that can be told to misbehave."""

import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@dataclass
class Server:
    folder: Path
    url: str = ""
    ranges: bool = True
    # One for each request in turn: a status, or {"cut": bytes to send before hanging up}.
    faults: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    starts: list = field(default_factory=list)


@contextmanager
def serving(folder):
    state = Server(folder)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
            start = int(asked[1]) if asked and state.ranges else 0
            state.requests.append(self.path)
            state.starts.append(start)
            file = folder / self.path.lstrip("/").partition("?")[0]
            fault = state.faults.pop(0) if state.faults else {}
            if self.headers["User-Agent"].lower().startswith("python-"):
                fault = 403  # as at Source Cooperative
            if isinstance(fault, int) or not file.is_file():
                self.send_error(fault if isinstance(fault, int) else 404)
                return
            content = file.read_bytes()
            size = len(content)
            self.send_response(416 if start >= size else 206 if start else 200)
            if start:
                extent = "*" if start >= size else f"{start}-{size - 1}"
                self.send_header("Content-Range", f"bytes {extent}/{size}")
            self.send_header("Content-Length", str(max(0, size - start)))
            self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content[start:][: fault.get("cut")])

    with listening(Handler) as state.url:
        yield state


class _Crowded(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def listening(handler):
    with _Crowded(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
