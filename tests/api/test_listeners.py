"""The security page lists exactly the ports and sockets that a default cluster opens."""

import contextlib
import re
import socket
import sys
from pathlib import Path

import psutil
import pytest

from ray_notebook.host.network import is_loopback
from support.waiting import wait_for
from support.wheels import CHECKOUT

ONLY_ON_FURTHER_NODES = {"relay"}
TITLES = {
    "gcs_server": "GCS",
    "raylet": "raylet",
    "ray::RuntimeEnvAgent": "runtime environment agent",
    "ray_notebook.supervisor.head_process": "head process",
}


def table_rows(heading):
    """The cells of each row of the first table under a heading of the page."""
    section = (CHECKOUT / "docs/security.md").read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [[cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", section, re.MULTILINE)[2:]]


def listeners(process):
    """The addresses of a process's listening TCP sockets, and of all its UDP sockets."""
    found = process.net_connections("inet")
    return {(c.type, *c.laddr) for c in found if c.status == psutil.CONN_LISTEN or c.type == socket.SOCK_DGRAM}


def kind_of(process):
    words = [word.strip().rpartition("/")[2] for word in process.cmdline()]
    title = next((TITLES[word] for word in words if word in TITLES), " ".join(words))
    return "worker" if title.startswith("ray::") else title


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows the paths of other processes' sockets.")
def test_the_security_page_lists_what_a_default_cluster_listens_on(shared):
    kernel = shared.new_kernel()
    driver = psutil.Process(kernel.pid)
    jupyters = listeners(driver)
    kernel.run("%load_ext ray_notebook\n%ray_start --quiet\nimport ray")
    kernel.run("@ray.remote\nclass Actor:\n    ping = lambda self: 1\nactor = Actor.remote()")
    kernel.run("ray.get(actor.ping.remote())")

    listed = {(row[0], int(row[1])) for row in table_rows("Ports of every cluster")}
    ports, paths = [], set()

    def measure():
        ports[:] = [("driver", listeners(driver) - jupyters)]
        for process in {driver, *shared.ray_processes()}:
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers.
                paths.update(Path(c.laddr) for c in process.net_connections("unix") if c.laddr)
                ports.extend([(kind_of(process), listeners(process))] if process != driver else [])
        return {(kind, len(found)) for kind, found in ports if found}

    with contextlib.suppress(AssertionError):  # The next statement shows the difference.
        wait_for(lambda: measure() == listed, 30)  # A worker that is starting has a port before it has its title.
    assert {(kind, len(found)) for kind, found in ports if found} == listed
    for _, found in ports:
        assert all(kind == socket.SOCK_STREAM and is_loopback(ip.removeprefix("::ffff:")) for kind, ip, _ in found)

    named = {name for row in table_rows("Sockets") for name in re.findall(r"`(.*?)`", row[0])}
    assert {re.sub(r"-[0-9a-f]+$", "-ID", path.name) for path in paths} == named - ONLY_ON_FURTHER_NODES
    assert all(path.is_relative_to(shared.record()["temp_dir"]) for path in paths)
