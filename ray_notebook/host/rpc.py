"""Sends and serves JSON requests over Unix sockets, with one request and one reply for each connection.

There is no authentication. Only the owner can open the folder that holds the socket.
"""

import functools
import json
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged

Ops = Mapping[str, Callable[..., dict[str, Any]]]

_MAX_REQUEST_BYTES = 16_000_000
# The servers of every release begin their refusal with these words. The advice is the client's, which may be newer.
_UNKNOWN_OP = "This cluster cannot do"
_OTHER_VERSION = (
    "This cluster cannot do that: it is still starting, or another version of ray-notebook started it. "
    "If that lasts, let its work finish and run %ray_restart, which keeps your variables."
)

_log = logging.getLogger(__name__)


class Unanswered(RayNotebookError):
    """An error that means that the other process is gone or did not answer in time."""


class Reply(dict[str, Any]):
    """A result that is encoded once, however often it is sent. It must not change afterwards."""

    @functools.cached_property
    def encoded(self) -> bytes:
        """Return the JSON reply that carries this result."""
        return json.dumps({"result": self}).encode()


def request(path: Path, op: str, params: Mapping[str, Any], timeout_s: float) -> dict[str, Any]:
    """Call `op` on the server at `path` and return its result.

    Raises `Unanswered` if no reply comes within `timeout_s`, and `RayNotebookError` if the server reports an error.
    """
    deadline = time.monotonic() + timeout_s
    received = bytearray()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_s)
            connection.connect(str(path))
            connection.sendall(json.dumps({"op": op, "params": params}).encode() + b"\n")
            while not received.endswith(b"\n"):
                connection.settimeout(max(deadline - time.monotonic(), 0.001))
                chunk = connection.recv(1 << 20)
                if not chunk:
                    raise Unanswered("it closed the connection")
                received += chunk
    except TimeoutError:
        raise Unanswered(f"it gave no answer in {timeout_s:g} s") from None
    except OSError as error:
        raise Unanswered(f"its socket failed: {error.strerror}") from None
    reply = json.loads(received)
    if "error" in reply:
        raise RayNotebookError(_OTHER_VERSION if reply["error"].startswith(_UNKNOWN_OP) else reply["error"])
    return dict(reply["result"])


class _RequestHandler(socketserver.StreamRequestHandler):
    """The handler of one connection to a `Server`."""

    timeout = 30
    server: "Server"

    def handle(self) -> None:
        """Read one request and write its reply."""
        with logged(_log, "answering a request", OSError):
            if line := self.rfile.readline(_MAX_REQUEST_BYTES):
                self.wfile.write(self._answer(line) + b"\n")

    def _answer(self, line: bytes) -> bytes:
        try:
            message = json.loads(line)
            if message["op"] not in self.server.ops:
                raise RayNotebookError(f"{_UNKNOWN_OP} {message['op']!r}.")
            result = self.server.ops[message["op"]](**message["params"])
            return (result if isinstance(result, Reply) else Reply(result)).encoded
        except RayNotebookError as error:
            return json.dumps({"error": str(error)}).encode()
        except Exception as error:
            _log.exception("A request failed")
            text = f"The cluster could not answer: {error!r}. `ray-notebook logs` has the details."
            return json.dumps({"error": text}).encode()


class Server(socketserver.ThreadingUnixStreamServer):
    """A server that starts at once and answers each request on a new thread. `ops` may grow while it runs."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, path: Path, ops: Ops, thread_name: str = "rpc") -> None:
        self.ops, self._path, self._closed = dict(ops), path, False
        path.unlink(missing_ok=True)
        super().__init__(str(path), _RequestHandler)
        path.chmod(0o600)
        threading.Thread(target=self._serve, name=thread_name, daemon=True).start()

    def close(self) -> None:
        """Stop serving, and delete the socket's file."""
        self._closed = True
        with logged(_log, "closing a server", OSError), socket.socket(socket.AF_UNIX) as waker:
            waker.setblocking(False)
            waker.connect(str(self._path))
        self._path.unlink(missing_ok=True)

    def _serve(self) -> None:
        with self:
            while not self._closed:
                self.handle_request()
