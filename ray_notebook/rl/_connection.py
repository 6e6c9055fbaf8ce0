"""This module holds `Client`, a simulator's connection to a gateway."""

import logging
import math
import os
import random
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.argument_types import explains_wrong_types
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.rl import _wire
from ray_notebook.rl._values import from_wire, to_wire
from ray_notebook.rl._wire import Message

_log = logging.getLogger(__name__)

ADDRESS_VARIABLE = "RAY_NOTEBOOK_GATEWAY"
TOKEN_VARIABLE = "RAY_NOTEBOOK_GATEWAY_TOKEN"

_HANDSHAKE_S = 20
_MAX_REPLY_BYTES = 64 << 20
_MAX_PAUSE_S = 2.0


class GatewayError(RayNotebookError):
    """The error raised when a gateway refuses a client or cannot be reached. `code` says why in a word."""

    _shown_as = "GatewayError"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A connection for one simulator, which plays one episode at a time. It connects and reconnects by itself.

    `address` is `host:port`, or several of them, of which it takes any that answers. It gives up after `retry_s`
    without a connection, or never if that is None. Only `close` may be called from another thread.
    """

    @explains_wrong_types
    def __init__(
        self,
        address: str | Iterable[str] | None = None,
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        retry_s: float | None = 300,
    ) -> None:
        self._addresses = parse_addresses(os.environ.get(ADDRESS_VARIABLE, "") if address is None else address)
        self._token = _find_token(token, token_file)
        self._retry_s = math.inf if retry_s is None else float(retry_s)
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        self._parser = _wire.Parser(_MAX_REPLY_BYTES)
        self._welcome: Message = {}
        self._agents: dict[str, Any] = {}
        self._ended: set[Any] = set()
        self._playing = False

    def reset(self, observation: Any) -> Any:
        """Begin an episode, abandoning any that is under way, and return the first action.

        With several agents, the observation and the action are dicts by agent.
        """
        self._agents, self._ended = {}, set()
        return self._begin(observation, resumed=False)

    def step(self, observation: Any, reward: Any, terminated: Any = False, truncated: Any = False) -> Any:
        """Report what the last action led to. Returns the next action, or None once the episode is over.

        If the connection was lost, the rest of the episode goes on over a new one.
        """
        if not self._playing:
            raise GatewayError("No episode is under way. Call reset() first.", "out_of_order")
        message = {"type": "step", "obs": self._observation(observation)}
        for key, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            message[key] = {str(k): item for k, item in value.items()} if isinstance(value, Mapping) else value
        self._ended |= _ended(terminated) | _ended(truncated)
        with logged(_log, "sending a step to the gateway", OSError):
            return self._action(self._ask(message))
        if "__all__" in self._ended or (self._ended and self._ended.issuperset(self._agents.values())):
            self._playing = False
            return None
        if self._ended:
            observation = {agent: value for agent, value in observation.items() if agent not in self._ended}
        return self._begin(observation, resumed=True)

    def close(self) -> None:
        """Disconnect for good. A call that waits in another thread raises, and `play` returns."""
        self._closed.set()
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, observation: Any, resumed: bool) -> Any:
        while True:
            self._connect()
            try:
                message = {"type": "reset", "obs": self._observation(observation), "resumed": resumed}
                return self._action(self._ask(message))
            except OSError as error:
                log_error(_log, "beginning an episode at the gateway", error)
                self._closed.wait(random.uniform(0, 0.1))

    def _observation(self, observation: Any) -> Any:
        if self._welcome["multi_agent"] and isinstance(observation, Mapping):
            self._agents.update((str(agent), agent) for agent in observation)
        return to_wire(observation, self._welcome["observation_space"])

    def _action(self, reply: Message) -> Any:
        self._playing = reply["type"] == "action"
        if not self._playing:
            return None
        action = from_wire(reply["action"], self._welcome["action_space"])
        return {self._agents[key]: item for key, item in action.items()} if self._welcome["multi_agent"] else action

    def _connect(self) -> Message:
        """Connect if necessary, retrying for up to `retry_s`, and return the gateway's welcome message."""
        deadline, pause_s = time.monotonic() + self._retry_s, 0.1
        while self._socket is None:
            refusals, reason = [], ""
            # In random order, so that clients spread over the ports.
            targets = random.SystemRandom().sample(self._addresses, len(self._addresses))
            for target in targets:
                if self._closed.is_set():
                    raise GatewayError("This client is closed.", "closed")
                try:
                    return self._greet(target)
                except GatewayError as error:
                    refusals.append(error)
                except (OSError, UnicodeError) as error:
                    reason = f"{target[0]}:{target[1]}: {getattr(error, 'strerror', None) or error}"
                self._disconnect()
            if len(refusals) == len(targets):
                raise refusals[0]
            if time.monotonic() >= deadline:
                raise GatewayError(
                    f"No gateway took this client within {self._retry_s:g} s ({reason}). Check that training runs, and "
                    "for a client on another machine that rl.gateway() was given `listen`.",
                    "unreachable",
                )
            self._closed.wait(random.uniform(0.5, 1) * pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        return self._welcome

    def _greet(self, target: tuple[str, int]) -> Message:
        connection = self._socket = socket.create_connection(target, _HANDSHAKE_S)
        self._parser.buffer.clear()
        # Linux can connect a socket to itself while nothing listens, which would keep the gateway off its port.
        if self._closed.is_set() or connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nothing listens there")
        _wire.set_socket_options(connection)
        nonce = self._ask(None).get("nonce")
        hello = {"type": "hello", "version": _wire.VERSION, "proof": _wire.proof(self._token, str(nonce))}
        welcome = self._ask(hello)
        if welcome["type"] != "welcome":
            raise GatewayError(f"What answers at {target[0]}:{target[1]} is not a gateway.", "malformed")
        connection.settimeout(None)
        self._welcome = welcome
        return welcome

    def _ask(self, message: Message | None) -> Message:
        """Send `message`, if any, and return the reply. Raise OSError if another connection might succeed."""
        data = b"" if message is None else self._frame(message)
        try:
            if (connection := self._socket) is None:
                raise ConnectionResetError("the connection was lost")
            if data:
                connection.sendall(data)
            while (reply := self._parser.take()) is None:
                if not (received := self._receive(connection)):
                    raise ConnectionResetError("the gateway hung up")
                self._parser.buffer += received
            if reply["type"] != "error":
                return reply
            if reply.get("retry"):
                raise ConnectionResetError(reply.get("message"))
            raise GatewayError(f"The gateway refused this client. {reply.get('message')}", str(reply.get("code")))
        except BaseException as error:
            # After an interrupt too, or the next call would take this one's reply for its own.
            self._disconnect()
            if isinstance(error, _wire.Violation):
                raise GatewayError("What answers at that address is not a gateway.", "malformed") from error
            raise

    def _receive(self, connection: socket.socket) -> bytes:
        return connection.recv(_wire.READ_BYTES)

    def _frame(self, message: Message) -> bytes:
        try:
            data = _wire.frame(message)
        except (TypeError, ValueError) as error:
            raise GatewayError(
                f"This step cannot be sent: {error}. Observations and rewards must be finite numbers.", "malformed"
            ) from error
        if message["type"] != "hello" and len(data) - 4 > self._welcome["max_frame_bytes"]:
            raise GatewayError(
                f"This step takes {len(data) - 4:,} bytes, and the gateway allows {self._welcome['max_frame_bytes']:,}."
                " Give rl.gateway() a larger max_frame_size.",
                "too_large",
            )
        return data

    def _disconnect(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            _wire.hang_up(connection)
            connection.close()


def parse_addresses(given: str | Iterable[str]) -> list[tuple[str, int]]:
    """Return (host, port) pairs from `host:port` strings, given as a list or separated by commas."""
    targets = []
    for address in given.split(",") if isinstance(given, str) else list(given) or [""]:
        host, _, port = str(address).strip().rpartition(":")
        if not (host and "/" not in host and port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536):
            # What was given is not repeated, in case it is the token.
            raise GatewayError(
                f"Give the gateway's address as host:port, or set {ADDRESS_VARIABLE}. rl.find() shows it.", "address"
            )
        targets.append((host.strip("[]"), int(port)))
    return targets


def _find_token(token: str | None, file: str | os.PathLike[str] | None) -> str:
    if token is None and file is not None:
        try:
            token = Path(file).expanduser().read_text(errors="replace")
        except OSError as error:
            raise GatewayError(f"Cannot read the token's file: {error.strerror}. Check token_file.", "token") from None
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE, "")
    token = token.strip()
    if not token:
        raise GatewayError(
            f"A gateway needs its token. Give token or token_file, or set {TOKEN_VARIABLE}. rl.find() names the file.",
            "token",
        )
    return token


def _ended(flags: Any) -> set[Any]:
    if isinstance(flags, Mapping):
        return {agent for agent, flag in flags.items() if flag}
    return {"__all__"} if flags else set()
