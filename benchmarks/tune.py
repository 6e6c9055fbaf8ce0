"""How busy Tune keeps the slots, through `ray_notebook.tune.fit` and through a stock `Tuner.fit()`.

The head has no CPUs, and two nodes have room for 6 trials of 8 CPUs and a quarter of a GPU. The GPUs are only declared,
as the trials sleep. A custom searcher suggests, and ASHA stops trials early. "Busy" is the time inside the trainable
from second 16 to the end of a run, over 6 slots. Both sides use the same cluster.

Name `new`, `reused` or `slow` to run only those rows.
"""

import sys

import common

ROUND = """
import json, os, pathlib, random, tempfile, time
import ray_notebook
from ray import tune

SLOTS, BEGIN_S = 6, 16

class Search(tune.search.Searcher):
    def __init__(self, delay_s):
        super().__init__("loss", "min")
        self.delay_s, self.random = delay_s, random.Random(0)

    def suggest(self, trial_id):
        time.sleep(self.delay_s)
        return {"x": self.random.random()}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

def busy(ours, reuse, end_s, delay_s, shortest_s, longest_s):
    folder = pathlib.Path(tempfile.mkdtemp(dir="."))
    log = (folder / "spans").resolve()
    log.touch()

    def train(config):
        for step in range(longest_s):
            with open(log, "a") as file:
                file.write(f"{time.time()}\\n")
            time.sleep(1)
            tune.report({"loss": config["x"]})

    asha = tune.schedulers.ASHAScheduler(max_t=longest_s, grace_period=shortest_s, reduction_factor=2)
    options = {
        "tune_config": tune.TuneConfig(
            metric="loss", mode="min", num_samples=1000, time_budget_s=end_s, reuse_actors=reuse,
            search_alg=Search(delay_s), scheduler=asha,
        ),
        "run_config": tune.RunConfig(name="run", storage_path=str(folder.resolve()), verbose=0),
    }
    trainable, began = tune.with_resources(train, {"cpu": 8, "gpu": 0.25}), time.time()
    ray_notebook.tune.fit(trainable, **options) if ours else tune.Tuner(trainable, **options).fit()
    starts = [float(line) - began for line in log.read_text().split()]
    inside = sum(max(0, min(start + 1, end_s) - max(start, BEGIN_S)) for start in starts)
    return 100 * inside / (SLOTS * (end_s - BEGIN_S))
"""
QUICK, SLOW = "delay_s=0, shortest_s=4, longest_s=10", "delay_s=1.5, shortest_s=10, longest_s=20"


def new(busy):
    """The window covers about five trials in each slot, so that it matters little where in a trial it ends."""
    stock, ours = busy(False, False, 61, QUICK), busy(True, False, 61, QUICK)
    common.report("new actors", [ours], [stock], "% busy", at_least=1.0)


def reused(busy):
    common.report("reused actors, against full slots", [busy(True, True, 26, QUICK)], [100], "% busy", at_least=0.9)


def slow(busy):
    ours, stock = busy(True, True, 36, SLOW), busy(False, True, 36, SLOW)
    common.report("1.5 s suggest(), both reusing", [ours], [stock], "% busy")
    common.report("  against full slots", [ours], [100], "% busy", at_least=0.8)


def main():
    parts = {part.__name__: part for part in (new, reused, slow)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    common.isolate()
    common.compile_bytecode()
    with common.user() as user:
        user.cli("start", "--num-cpus", "0", "--object-store-memory", "200MB")
        user.cli("workers", "add", "local", "--count", "2", "--cpus", "24", "--gpus", "2", "--wait")
        kernel = user.kernel("--quiet --no-state")
        kernel.run(ROUND + "\nimport ray_notebook.tune")
        for part in chosen:
            part(lambda ours, reuse, end_s, trials: kernel.value(f"busy({ours}, {reuse}, {end_s}, {trials})"))


if __name__ == "__main__":
    main()
