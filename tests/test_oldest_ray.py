"""The main story on the oldest Ray that we claim, and on the ipykernel that ties a thread's output to one cell."""

import json
import os
import signal

import pytest

from ray_notebook.engine import compat, private_names
from support import images
from support.rl import need_rllib
from support.users import START
from support.waiting import wait_for
from support.wheels import CHECKOUT, environment_without_us

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

PACKAGES = """
    ray[tune]==2.52.0 ipykernel==6.29.5 ipython<9 ipywidgets==7.7.1 click==8.1.7 psutil==5.9.5 cloudpickle==3.0.0
    platformdirs xxhash filelock numpy grpcio==1.62.2
"""
SEARCH = """
import ray_notebook
from ray import tune

def search(num_samples):
    return ray_notebook.tune.fit(
        lambda config: print("from a trial") or {"loss": config["x"]},
        name="old",
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=num_samples),
        run_config=tune.RunConfig(storage_path="results", verbose=0),
    )
"""
DQN = """
import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.dqn import DQNConfig
from ray_notebook import rl

class Lever:
    def reset(self, seed=None):
        return [0], {}
    def step(self, action):
        return [0], float(action), True, False, {}

config = DQNConfig().training(num_steps_sampled_before_learning_starts=64, epsilon=[[0, 1], [300, 0]], lr=0.01)
config.env_runners(num_env_runners=0, rollout_fragment_length=32).rl_module(model_config={"fcnet_hiddens": [16]})
config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=128).debugging(seed=1)
algo = rl.gateway(config, observation_space=Box(-1, 1, (1,)), action_space=Discrete(2)).build_algo()
simulators = rl.launch(Lever, 4, processes=1)
mean = max(algo.train()["env_runners"].get("episode_return_mean", 0) for _ in range(12))
"""
MISSING_NAMES = """
import importlib, json, sys
from ray_notebook.engine import compat, private_names

for scope in sys.argv[1:]:
    importlib.import_module(private_names.SCOPES[scope])
missing = [name for scope in sys.argv[1:] for row in compat.missing(scope) for name in row.names]
print(json.dumps([compat.imported_version("ray")[:2], missing]))
"""


def missing_names(python, scopes):
    printed = images.run(python, "-c", MISSING_NAMES, *scopes, env={**os.environ, "PYTHONPATH": str(CHECKOUT)})
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = images.environment(tmp_path_factory.mktemp("oldest") / "env", "3.12", PACKAGES.split())
    # An optional package of jsonschema that costs each of this Ray's processes seconds to import.
    images.uv("pip", "uninstall", "--python", python, "rfc3987-syntax")
    return python


def test_the_table_of_private_names_holds(python):
    scopes = [scope for scope in private_names.SCOPES if scope not in ("dashboard", "rllib")]
    assert missing_names(python, scopes) == [list(compat.OLDEST_RAY), []]


def test_crash_restore_heal_and_a_job(user, python):
    kernel = user.new_kernel(python=python, env={**images.variables(python), "PYTHONPATH": CHECKOUT})
    assert kernel.run("import ray\n" + START).stderr.replace("Outdated packages", "").count("Warning") == 0
    kernel.run("import numpy as np, os, time\ndata = np.arange(200_000); ref = ray.put(data)")
    kernel.run("from ray_notebook.engine import store_views; borrowed = ray.get(ref)[1:]")
    kernel.run("with store_views.hold() as held: assert len(held) == 1\ndel borrowed, store_views, held")

    cell = kernel.send(
        "ray.get(ray.remote(lambda: print('from a task')).remote())\nwhile not os.path.exists('seen'): time.sleep(0.05)"
    )
    wait_for(lambda: "from a task" in kernel.so_far(cell).stdout)
    (user.work / "seen").touch()
    kernel.result(cell)

    kernel.crash()
    again = kernel.run(START)
    assert "segmentation fault" in again.text and "Restored" in again.text and "token" not in again.text
    assert kernel.value("int(ray.get(ref)[-1])") == 199_999

    for restarts, part in enumerate(("gcs_server", "raylet")):
        kernel.run("%ray_state save")
        os.kill(next(process.pid for process in user.ray_processes() if process.name() == part), signal.SIGKILL)
        wait_for(lambda: user.record()["restarts"] > restarts)  # noqa: B023
        assert kernel.value("int(ray.get(ref)[-1])") == 199_999

    kernel.run("%%ray_job total --wait\ntotal = int(ray.get(ray.remote(lambda d: d.sum()).remote(data)))")
    assert kernel.value("total == int(data.sum())") is True
    assert "1.0" in kernel.run("!python -c 'import ray; ray.init(num_cpus=9); print(ray.get(ray.put(1.0)))'").stdout
    kernel.run("%ray_stop")


def test_a_search_resumes(user, python):
    kernel = user.new_kernel(python=python, env={**images.variables(python), "PYTHONPATH": CHECKOUT})
    kernel.run(f"{START}\n{SEARCH}\nfirst = search(2)")
    kernel.crash()
    assert "Kept 2 finished trials" in kernel.run(f"{START}\n{SEARCH}\ngrid = search(3)").text
    assert kernel.value("[len(grid), grid.num_errors]") == [3, 0]
    trial = kernel.value("grid[2].metrics['trial_id']")
    wait_for(lambda: "from a trial" in kernel.run(f"%ray_logs --trial {trial}").text)


def test_dqn_stops_exploring_behind_a_gateway(user, tmp_path):
    need_rllib()
    # torch is large, so all but these two is borrowed, and their newer copies have to stay out of sight.
    python = environment_without_us(tmp_path / "env")
    images.uv("pip", "install", "--python", python, "--no-deps", "ray==2.52.0", "gymnasium==1.1.1")
    assert missing_names(python, ["dashboard", "rllib"]) == [list(compat.OLDEST_RAY), []]
    kernel = user.new_kernel(python=python, env={"PYTHONPATH": CHECKOUT, "OMP_NUM_THREADS": "1"})
    output = kernel.run(f"{START} --no-state\n{DQN}", timeout_s=400).text
    assert kernel.value("[ray.__version__, bool(mean > 0.9)]") == ["2.52.0", True]
    assert "(raylet)" not in output and "gcs_server" not in output
