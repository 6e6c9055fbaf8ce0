"""Starting, stopping and restarting, in real kernels and on the real command line."""

import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from ray_notebook.host.network import free_port, is_loopback
from ray_notebook.host.processes import ProcessId
from support.users import START
from support.waiting import wait_for

SMALL = ("--num-cpus", "1", "--object-store-memory", "100MB")
TASK = "ray.get(ray.remote(lambda: 42).remote())"


def identities(processes):
    return [ProcessId.of(process.pid) for process in processes]


def survivors(processes):
    return [process for process in processes if process and process.alive()]


def test_eight_starts_at_once_give_one_cluster(user):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: user.cli("start", *SMALL).stdout, range(8)))
    assert sorted(output.split()[0] for output in outputs) == ["Already"] * 7 + ["Started"]
    supervisors = [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[-1:] == ["ray_notebook.supervisor"]
        and process.environ().get("RAY_NOTEBOOK_HOME") == str(user.home)
    ]
    assert [process.pid for process in supervisors] == [user.status()["supervisor_pid"]]


def test_the_defaults_are_safe(shared):
    kernel = shared.kernel("--no-state --quiet")
    assert kernel.value(f"[ray := __import__('ray')] and {TASK}") == 42
    record, processes = shared.record(), shared.ray_processes()
    listeners = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listeners and all(is_loopback(ip.removeprefix("::ffff:")) for ip in listeners)
    for process in processes:
        assert "dashboard" not in " ".join(process.cmdline()[:3])
        assert not [m.path for m in process.memory_maps() if "cygrpc" in m.path]
    assert kernel.value("'grpc' in __import__('sys').modules") is False

    token_file = Path(record["temp_dir"], "token")
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(token_file.parent.stat().st_mode) == stat.S_IMODE(shared.home.stat().st_mode) == 0o700
    public = [shared.cli("status", "--json").stdout, json.dumps(record), *(" ".join(p.cmdline()) for p in processes)]
    assert token_file.read_text() not in "".join(public)


def test_a_driver_without_the_token_is_refused(shared, tmp_path):
    (tmp_path / "token").write_text("0" * 64)
    done = shared.cli(
        *("start", "--name", "stranger", "--address", shared.record()["address"], "--start-timeout", "90"),
        env={
            "RAY_NOTEBOOK_HOME": tmp_path / "home",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": tmp_path / "token",
        },
        check=False,
    )
    assert done.returncode == 1
    assert "RAY_AUTH_TOKEN_PATH" in done.stderr


def test_starting_again_is_safe_and_names_the_options_that_differ(shared):
    kernel = shared.kernel("--no-state --quiet")
    kernel.run("import ray; ref = ray.put('kept')")
    assert "keeps the options" not in kernel.run("%ray_start --num_cpus=2 --object-store-memory 0.5 GB # same").text
    again = kernel.run("n = 5\n%ray_start --num-cpus $n")
    assert "--num-cpus is 2, not 5" in again.text and "%ray_restart" in again.text
    assert kernel.value("ray.get(ref)") == "kept"


def test_no_interrupt_restart_or_kill_of_a_kernel_reaches_ray(user, kernel):
    kernel.run(START + " --no-state")
    before = [process for process in user.ray_processes() if not process.name().startswith("ray::IDLE")]
    assert not set(before) & set(psutil.Process(kernel.pid).children(recursive=True))
    before = identities(before)
    waiting = kernel.send("print('waiting', flush=True); __import__('time').sleep(600)")
    wait_for(lambda: "waiting" in kernel.so_far(waiting).stdout)
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.result(waiting).error
    kernel.restart()
    os.killpg(os.getpgid(kernel.pid), signal.SIGKILL)
    kernel.revive()
    assert "Attached to the cluster 'default'" in kernel.run(START + " --no-state").text
    assert survivors(before) == before


def test_stop_leaves_no_process_and_undoes_our_changes(shared, user, kernel):
    kernel.run("import faulthandler, os, signal, sys, threading, ray")
    state = (
        "[dict(os.environ), id(ray.init), id(ray.shutdown), id(ray.wait), faulthandler.is_enabled(),"
        " [str(finder) for finder in sys.meta_path if 'held_sources' not in str(finder)],"  # That one stays.
        " {k: len(v) for k, v in get_ipython().events.callbacks.items()},"
        " [str(signal.getsignal(n)) for n in range(1, 64) if n not in (32, 33)]]"
    )
    before = kernel.value(state)
    kernel.run(START)
    escaped = kernel.value(
        "ray.get(ray.remote(lambda: __import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid)"
        ".remote())"
    )
    ours, others = identities([*user.ray_processes(), psutil.Process(escaped)]), identities(shared.ray_processes()[:3])
    temp_dir = Path(user.record()["temp_dir"])

    assert "Stopped" in kernel.run("%ray_stop").text
    assert survivors(ours) == [] and survivors(others) == others
    assert not temp_dir.exists()
    assert kernel.value(state) == before
    assert kernel.value("ray.is_initialized()") is False
    wait_for(lambda: not kernel.value("[t.name for t in threading.enumerate() if 'ray' in t.name]"))
    assert user.status()["state"] == "stopped" and user.cli("status", check=False).returncode == 1
    assert "not running" in kernel.run("%ray_stop").text

    kernel.run(START)  # another token and port
    assert kernel.value(TASK) == 42


@pytest.mark.parametrize("victims", [["supervisor"], ["supervisor", "head"]])
def test_stop_leaves_no_process_after_the_supervisor_was_killed(user, victims):
    user.cli("start", *SMALL)
    record, processes = user.record(), identities(user.ray_processes())
    for victim in victims:
        os.kill(record[victim]["pid"], signal.SIGKILL)
    wait_for(lambda: user.status()["state"] == "failed")
    user.cli("stop")
    assert survivors(processes) == []
    assert not Path(record["temp_dir"]).exists()


def test_a_record_whose_pids_now_belong_to_others_kills_nobody(user):
    user.cli("start", *SMALL)
    record = user.record()
    user.cli("stop")
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        try:
            for role in ("supervisor", "head", "raylet"):
                record[role]["pid"] = stranger.pid
            next(user.home.glob("clusters/*/cluster.json")).write_text(json.dumps(record))
            assert user.status()["state"] == "failed"
            user.cli("stop")
            assert stranger.poll() is None
        finally:
            stranger.kill()


@pytest.mark.extended
def test_stop_needs_force_while_another_notebook_is_attached(user):
    first, second = user.new_kernel(), user.new_kernel(env={"JPY_SESSION_NAME": str(user.work / "other.ipynb")})
    first.run(START)
    second.run(START + "\nimport ray; kept = ray.put(list(range(100_000)))")
    refusal = first.run("%ray_stop", check=False).error
    assert "other.ipynb" in refusal and "--force" in refusal
    first.run("%ray_stop --force")

    told = second.run("x = 1")
    assert "stopped on request" in told.text and "%ray_start" in told.text
    assert "%ray_start" in second.run("ray.put(1)", check=False).error
    assert second.run("x = 2").text == ""
    second.run("%ray_start")
    assert second.value("len(ray.get(kept))") == 100_000


def test_restart_changes_what_is_given_and_keeps_the_rest(user, kernel):
    kernel.run(START + """ --resources '{"licence": 3}'\nimport os, ray\nanswer = 42""")
    before = identities(user.ray_processes()[1:])
    assert "object store" in kernel.run("%ray_restart --object-store-memory 900TB", check=False).error
    assert "Restarted" in kernel.run("%ray_restart --num-cpus 1").text
    assert survivors(before) == []
    assert kernel.value(f"[answer, {TASK}, ray.cluster_resources()['CPU'], ray.cluster_resources()['licence']]") == [
        *(42, 42, 1, 3)
    ]


@pytest.mark.extended
def test_an_unused_cluster_stops_by_itself(user, kernel):
    kernel.run(START + " --idle-timeout 2s --no-state --quiet")
    kernel.run(
        "import ray\n@ray.remote\nclass Keeper:\n    def ping(self): return __import__('os').getpid()\n"
        "keeper = Keeper.options(name='keeper', lifetime='detached').remote()"
    )
    actor = kernel.value("ray.get(keeper.ping.remote())")
    processes = identities(user.ray_processes())
    kernel.shutdown()
    left_at = user.status()["sampled_at"]
    wait_for(lambda: user.status()["sampled_at"] > left_at + 4, what="twice the timeout to pass with a live actor")
    os.kill(actor, signal.SIGKILL)
    wait_for(lambda: not survivors(processes))
    assert "unused for 2 s" in user.cli("status", check=False).stdout


def test_an_interrupted_start_leaves_the_kernel_ready_to_try_again(user, kernel, tmp_path):
    gate = tmp_path / "gate"
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        f"while 'head_process' in ' '.join(sys.orig_argv) and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    )
    kernel.run(f"import os; os.environ['PYTHONPATH'] = {str(tmp_path)!r}")
    starting = kernel.send(START)
    wait_for(lambda: "Importing Ray (" in kernel.so_far(starting).stdout)
    kernel.interrupt()
    assert "goes on starting" in kernel.result(starting).text
    gate.touch()
    kernel.run("%ray_start\nimport ray")
    assert kernel.value(TASK) == 42


def test_a_start_that_hangs_ends_at_its_deadline_and_leaves_nothing(user, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if 'head_process' in ' '.join(sys.orig_argv): print('stuck here', flush=True); time.sleep(600)"
    )
    done = user.cli("start", "--start-timeout", "2s", env={"PYTHONPATH": tmp_path}, check=False)
    assert "not ready after 2 s" in done.stderr and "stuck here" in done.stderr
    wait_for(lambda: user.record()["temp_dir"] is None)
    assert user.status()["state"] == "failed"


def test_ray_is_not_ready_if_its_workers_cannot_start(user, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def refuse(event, arguments):\n"
        "    if event == 'open' and 'default_worker' in str(arguments[0]):\n"
        "        print('no workers today', file=sys.stderr); os._exit(3)\n"
        "sys.addaudithook(refuse)"
    )
    done = user.cli("start", *SMALL, env={"PYTHONPATH": tmp_path}, check=False)
    assert "workers die as they start" in done.stderr and "no workers today" in done.stderr


def test_someone_elses_cluster_is_watched_and_never_stopped(shared, user, kernel):
    record = shared.record()
    kernel.run(
        "import os\n"
        f"os.environ.update(RAY_AUTH_MODE='token', RAY_AUTH_TOKEN_PATH={record['temp_dir'] + '/token'!r})\n"
        f"%load_ext ray_notebook\n%ray_start --address {record['address']}\nimport ray, ray_notebook"
    )
    assert f"the cluster at {record['address']}" in kernel.run("%ray_start").text
    assert kernel.value(TASK) == 42
    wait_for(lambda: kernel.value("ray_notebook.status().resources.get('CPU', {}).get('total')") == 2)
    assert "someone else's" in kernel.run("%ray_restart", check=False).error
    assert "goes on running" in kernel.run("%ray_stop").text
    assert shared.status()["state"] == "running"


@pytest.mark.parametrize("how", ["option", "variable"])
def test_a_dead_address_is_refused(user, how):
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    arguments, env = (["--address", address], {}) if how == "option" else ([], {"RAY_ADDRESS": address})
    done = user.cli("start", *arguments, env=env, check=False)
    assert f"Nothing answers at {address}" in done.stderr
    assert not list(user.home.glob("clusters/*/cluster.json"))


def test_the_python_api_works_in_a_plain_script(user):
    script = (
        "import ray_notebook, sys\n"
        "assert 'ray' not in sys.modules and ray_notebook.status()['state'] == 'stopped'\n"
        "started = ray_notebook.start(name='plain', num_cpus=1, object_store_memory='100 MiB')\n"
        f"import ray; print(started.state, {TASK})\n"
        "print(ray_notebook.restart(num_cpus=2, quiet=True).name, ray.cluster_resources()['CPU'])\n"
        "ray_notebook.stop(); print(ray_notebook.status('plain').state)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=user.env(), capture_output=True, text=True)
    assert done.stdout.splitlines()[1:] == ["running 42", "plain 2.0", "stopped"], done.stderr


def test_reading_never_imports_ray(shared):
    for verb in ("status", "list", "logs", "state"):
        imports = shared.cli(verb, env={"PYTHONPROFILEIMPORTTIME": "1"}, check=False).stderr
        assert "ray_notebook" in imports and "| ray\n" not in imports.replace("  ", "").replace("|ray", "| ray")
    kernel = shared.new_kernel()
    kernel.run("%load_ext ray_notebook\n%ray_status")
    assert kernel.value("'ray' in __import__('sys').modules") is False
