"""Real kernels, driven as a user drives a notebook."""

import contextlib
import itertools
import json
import os
import queue
import re
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from jupyter_client.connect import port_names
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from support.waiting import wait_for

_ANSI = re.compile(r"\x1b\[[0-9;]*m")
_PLAIN_TRACEBACK = "Unexpected exception formatting exception"
_FIRST_ERROR = re.compile(r"line None, in .*\n(?: .*\n)*([\w.]+):? ?(.*)")
# Jupyter picks ports that the system may give to one of Ray's sockets before the kernel has bound them. These lie
# between the ports of Ray's workers and those that the system gives out, and each test process has its own share.
_PORTS = itertools.cycle(range(20_000 + os.getpid() % 31, 32_000, 31))


def _unused_port():
    for port in itertools.islice(_PORTS, 400):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("No port is free for a kernel.")


class KernelDied(AssertionError):
    """The error for a kernel that ended while a test waited for a cell."""


@dataclass
class Result:
    """All that one cell has output."""

    stdout: str = ""
    stderr: str = ""
    error: str | None = None
    """`Name: message`, if the cell raised."""
    traceback: str = ""
    displays: list = field(default_factory=list)
    """The MIME bundles that the cell displayed or returned."""
    progress: list = field(default_factory=list)
    """Each text that the progress bar has had. It is kept apart, because any cell may get a bar on a busy machine."""

    @property
    def text(self):
        shown = "".join(bundle.get("text/plain", "") + "\n" for bundle in self.displays)
        return _ANSI.sub("", self.stdout + self.stderr + shown)


class Kernel:
    """An ipykernel process, with methods that run cells in it, crash it and restart it."""

    def __init__(self, env, cwd, python=None):
        self.cwd = cwd
        ports = {name: _unused_port() for name in port_names}
        self.manager = KernelManager(context=zmq.Context.instance(), cache_ports=False, **ports)
        argv = [str(python or sys.executable), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=[*argv, "--HistoryManager.enabled=False"], language="python")
        self.manager.connection_file = os.path.join(env["JUPYTER_RUNTIME_DIR"], f"kernel-{os.urandom(8).hex()}.json")
        self._log = Path(self.manager.connection_file).with_suffix(".log")
        self._stderr = self._log.open("ab")
        self.manager.start_kernel(env=env, cwd=str(cwd), stderr=self._stderr)
        self._connect()

    def _connect(self):
        self.client = self.manager.blocking_client()
        self.client.context = zmq.Context.instance()  # one of its own can hang the run as it is collected
        self.client.start_channels(hb=False)
        try:
            self.client.wait_for_ready(timeout=120)
        except RuntimeError as error:
            raise KernelDied(f"The kernel did not start:\n{self._log.read_text(errors='replace')[-3000:]}") from error
        self._pending = {}

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def is_alive(self):
        return self.manager.is_alive()

    def send(self, code):
        """Queue a cell without waiting. Returns what `result` takes."""
        request = self.client.execute(code, stop_on_error=False)
        self._pending[request] = [Result(), False]
        return request

    def so_far(self, request):
        """What a cell has output until now, even after it ended."""
        while self._read(0):
            pass
        return self._pending[request][0]

    def result(self, request, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        entry = self._pending[request]
        while not entry[1]:
            if not self._read(0.2) and not self.is_alive():
                last_words = self._log.read_text(errors="replace")[-3000:]
                raise KernelDied(f"The kernel died:\n{last_words}\nThe cell had output:\n{entry[0].text}")
            assert time.monotonic() < deadline, f"The cell still ran after {timeout_s} s:\n{entry[0].text}"
        return entry[0]

    def run(self, code, check=True, timeout_s=120):
        result = self.result(self.send(code), timeout_s)
        assert not (check and result.error), f"{code}\n{result.text}\n{result.traceback or result.error}"
        return result

    def value(self, expression):
        """The value of an expression, which must suit JSON."""
        result = self.run(f"print('<<' + __import__('json').dumps(({expression})) + '>>')")
        return json.loads(re.search(r"<<(.*)>>", result.stdout)[1])

    def crash(self):
        """Segfault in a cell, and come back as Jupyter brings a kernel back."""
        self.send("import ctypes; ctypes.string_at(0)")
        self.revive()

    def kill(self, number=signal.SIGKILL):
        os.kill(self.pid, number)
        self.revive()

    def revive(self):
        """Wait for the kernel to die, then start its successor."""
        wait_for(lambda: not self.is_alive(), what="the kernel to die")
        self.restart(now=True)

    def restart(self, now=False):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def interrupt(self):
        self.manager.interrupt_kernel()

    def shutdown(self, now=True):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=now)
        self._stderr.close()

    def _read(self, timeout_s):
        try:
            message = self.client.get_iopub_msg(timeout=timeout_s)
        except queue.Empty:
            return False
        entry = self._pending.get(message["parent_header"].get("msg_id"))
        kind, content = message["msg_type"], message["content"]
        if entry is None:
            return True
        result = entry[0]
        if kind == "stream":
            setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
            if usage := re.search(r"^UsageError: .*", content["text"], re.MULTILINE | re.DOTALL):
                result.error = usage[0].strip()
        elif content.get("transient", {}).get("display_id", "").startswith("rnb-progress-"):
            result.progress.append(content["data"]["text/plain"])
        elif kind in ("display_data", "execute_result"):
            result.displays.append(content["data"])
        elif kind == "error":
            result.error = f"{content['ename']}: {content['evalue']}"
            result.traceback = _ANSI.sub("", "\n".join(content["traceback"]))
        elif kind == "status" and content["execution_state"] == "idle":
            entry[1] = True
            # An interrupt can land on an instruction that has no line. IPython then prints the traceback as text, and
            # sends no error message.
            if fallback := _PLAIN_TRACEBACK in result.stdout and _FIRST_ERROR.search(result.stderr):
                result.error, result.traceback = f"{fallback[1]}: {fallback[2]}", result.stderr
        return True
