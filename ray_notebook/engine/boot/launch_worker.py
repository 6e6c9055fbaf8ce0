"""The script that the raylet runs for each worker. It takes on the folder and environment of the worker's driver.

Workers of a stock `ray.init()` inherit these from the notebook. Ours descend from a head process that many notebooks
share, so they ask it. Ray's own script for this step imports Ray, so it is skipped when it is not needed.
"""

import sys

if not sys.flags.safe_path:
    del sys.path[0]

import contextlib
import json
import os
import signal
import socket
from typing import Any

_CONTEXT = "--serialized-runtime-env-context="
_DETAILS = "RAY_NOTEBOOK_CONTEXT_DETAILS"


def ask_head(op: str, **params: object) -> dict[str, Any]:
    """Send one request to the head process, or to a batch worker's node process, and return the result."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(os.environ["RAY_NOTEBOOK_HEAD_SOCKET"])
        connection.sendall(json.dumps({"op": op, "params": params}).encode() + b"\n")
        reply = json.loads(connection.makefile("rb").readline())
    return dict(reply["result"]) if "result" in reply else sys.exit(f"ray-notebook: {reply['error']}")


def context_number(arguments: list[str]) -> dict[str, str]:
    """Return the variable by which a runtime environment names one of its driver's contexts, if it has it."""
    context = json.loads(next((a.removeprefix(_CONTEXT) for a in arguments if a.startswith(_CONTEXT)), "{}"))
    return {name: value for name, value in (context.get("env_vars") or {}).items() if name == "RAY_NOTEBOOK_CONTEXT"}


def plain_variables(arguments: list[str]) -> dict[str, str] | None:
    """Return the variables of a runtime environment, or None if it has anything else or needs them expanded."""
    if any(a.startswith("--language") and a != "--language=PYTHON" for a in arguments):
        return None
    context = json.loads(next((a.removeprefix(_CONTEXT) for a in arguments if a.startswith(_CONTEXT)), "{}"))
    variables: dict[str, str] = context.pop("env_vars", None) or {}
    if context.pop("py_executable", sys.executable) != sys.executable or any(context.values()):
        return None
    return None if any("$" in value for value in variables.values()) else variables


def ask_for_copy(path: str, argv: list[str], env: dict[str, str]) -> int | None:
    """Ask the template for a fork that runs `argv` in our place. Return its pid, or None if there is none."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        pid = os.getpid()
        request = {"argv": argv, "env": env, "cwd": os.getcwd(), "pid": pid, "leads_group": os.getpgrp() == pid}
        connection.settimeout(20)
        connection.connect(path)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(32))
    return None


def main() -> None:
    """Start the worker as a fork of the template if possible, and otherwise as a new Python."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # inherited from the raylet, which blocks it
    arguments = sys.argv[1:]
    offered = dict(os.environ) | context_number(arguments)
    context = ask_head("worker_context", job_id=os.environ.get("RAY_JOB_ID"), pid=os.getpid(), env=offered)
    env = context["env"]
    if _DETAILS in env:  # Its copy of the variables is for other nodes, and could make it longer than Linux allows.
        env[_DETAILS] = json.dumps({k: v for k, v in json.loads(env[_DETAILS]).items() if k != "variables"})
    with contextlib.suppress(OSError):  # the driver's folder may have been deleted
        os.chdir(context["cwd"])
    variables = plain_variables(arguments)
    if variables is None:
        arguments = [context["setup_script"], *arguments]
    else:
        env |= variables
        arguments = [a for a in arguments if not a.startswith(("--language=", _CONTEXT))]
        pid = context.get("forks") and ask_for_copy(context["forks"], arguments, env)
        if pid and ask_head("worker_moved", pid=pid)["lives"]:
            return
    os.execve(sys.executable, [sys.executable, *arguments], env)


if __name__ == "__main__":
    main()
