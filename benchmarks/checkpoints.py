"""What checkpoints cost on a large namespace, against kishu, `dill.dump_module`, a bare kernel and `pickle.load`.

The first run installs requirements/peers.txt in an environment of its own, unless KISHU_PYTHON names a Python
that has them. SCALE from the environment multiplies the size, which is 1.4 GB of kernel at 1. With `--alone`, there
are no peers and no plain pickle, so that a kernel can take half of the machine's memory.
"""

import argparse
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import common
import psutil

# A 520 MB array, a frame of 5M rows with strings, 2M Python strings and a dict of 1M entries, times SCALE.
CREATE = """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
array = rng.random(int(65e6 * SCALE))
rows = int(5e6 * SCALE)
frame = pd.DataFrame({"id": np.arange(rows), "x": rng.random(rows), "y": rng.random(rows)})
frame["name"] = ("user-" + frame["id"].astype(str)).astype("string[pyarrow]")
texts = pd.Series([f"text number {i}" for i in range(int(2e6 * SCALE))], dtype=object)
table = {f"key-{i}": i for i in range(int(1e6 * SCALE))}
"""
SCALE = float(os.environ.get("SCALE", 1))
TIMEOUT_S = 3600
DUMP = """
with open("plain.pickle", "wb") as file:
    __import__("pickle").dump({"array": array, "frame": frame, "texts": texts, "table": table}, file, 5)
del file
"""
# Checksums of all the data, made a slice at a time so that they take little memory.
CHECKSUMS = """
def checksums():
    import xxhash
    def of_texts(items):
        import itertools
        digest, items = xxhash.xxh3_64(), iter(items)
        while text := "\\n".join(itertools.islice(items, 100_000)):
            digest.update(text.encode())
        return digest.hexdigest()
    numbers = [array, *(frame[column].to_numpy() for column in ("id", "x", "y")), np.fromiter(table.values(), int)]
    names = (name for start in range(0, rows, 100_000) for name in frame["name"].iloc[start : start + 100_000].tolist())
    return [*map(xxhash.xxh3_64_hexdigest, numbers), *map(of_texts, (names, texts.to_numpy(), table))]
"""
TOUCHES = ("array[5] += 1", "frame.shape;", "table['key-5'] += 1")
RESTORE = """
import pathlib, pickle, sys, time, numpy, pandas, pyarrow
from ray_notebook.checkpoints import restore
path, namespace = pathlib.Path(sys.argv[1]), {}
started = time.perf_counter()
if path.is_dir():
    assert not restore(path, namespace).lost
else:
    namespace = pickle.load(path.open("rb"))
print(time.perf_counter() - started)
"""


def timed(kernel, cell):
    started = time.perf_counter()
    kernel.run(cell, timeout_s=TIMEOUT_S)
    return time.perf_counter() - started


def settle(kernel):
    """Wait for the writers from outside, because a cell would start another."""
    while writers := psutil.Process(kernel.pid).children():
        psutil.wait_procs(writers)


def with_checkpoints(user):
    """A kernel as a user has it: attached to a cluster that it did not start."""
    user.cli("start", "--num-cpus", "1", "--object-store-memory", "100MB")
    kernel = user.kernel("--quiet")
    settle(kernel)
    return kernel, max(user.home.glob("checkpoints/*/*"), key=lambda run: run.name)


def save_cost(kernel, cell):
    """Seconds from the end of `cell` until it is saved, the kernel's memory, and the most that writers add."""
    samples, done = [], threading.Event()

    def private(process):
        return process.memory_full_info().uss

    def sample():
        while not done.wait(0.02 * SCALE):
            samples.append(common.total(psutil.Process(kernel.pid).children(recursive=True), private))

    kernel.run(cell, timeout_s=TIMEOUT_S)
    idle, started = psutil.Process(kernel.pid).memory_info().rss, time.perf_counter()
    sampler = threading.Thread(target=sample)
    sampler.start()
    settle(kernel)
    seconds = time.perf_counter() - started
    done.set()
    sampler.join()
    return seconds, idle, max(samples, default=0)


def files(run):
    return {path: path.stat().st_size for part in ("chunks", "checkpoints") for path in (run / part).iterdir()}


def peers_python():
    """kishu requires backports of standard modules, which must stay out of the project's environment."""
    if "KISHU_PYTHON" in os.environ:
        return os.environ["KISHU_PYTHON"]
    folder, requirements = Path(sys.prefix) / "peers", common.ROOT / "requirements" / "peers.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python


def peer_kernel(user):
    kernel = user.new_kernel({"ENV_KISHU_TEST_MODE": "1", "KISHU_PATH_ROOT": user.folder}, python=peers_python())
    kernel.run(f"SCALE = {SCALE}\n{CREATE}", timeout_s=TIMEOUT_S)
    return kernel


def start_kishu(user):
    """Its kernel, and the cell in which it takes stock of the namespace, which keeps one core busy for a minute."""
    kernel = peer_kernel(user)
    (user.work / "peer.ipynb").write_text('{"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": []}')
    # kishu complains about the cell that installs it.
    kernel.run("import kishu; kishu.init_kishu('peer.ipynb')", check=False, timeout_s=TIMEOUT_S)
    return kernel, kernel.send("x = 0")


def dill_pause(user):
    """In processor time, which kishu's work on the other core does not add to."""
    kernel = peer_kernel(user)
    before = common.cpu_seconds([psutil.Process(kernel.pid)])
    timed(kernel, "__import__('dill').dump_module('dill.pickle')")
    seconds = common.cpu_seconds([psutil.Process(kernel.pid)]) - before
    kernel.shutdown(now=True)
    (user.work / "dill.pickle").unlink()
    return seconds


def compare_restores(run, plain):
    """Each load is in a new process, and the files are in the page cache."""
    loads = [float(subprocess.check_output([sys.executable, "-c", RESTORE, path])) for path in (run, plain) * 7]
    common.report("restore against pickle.load", loads[0::2], loads[1::2], "s", at_most=1)


def crash_and_restore(kernel):
    """Kill the kernel, restore in its successor, and check that every value is what it was."""
    kernel.run(CHECKSUMS)
    before = kernel.run("print(checksums())", timeout_s=TIMEOUT_S).stdout.splitlines()[-1]
    settle(kernel)
    kernel.kill()
    seconds = timed(kernel, "%load_ext ray_notebook\n%ray_start")
    size = psutil.Process(kernel.pid).memory_info().rss
    after = kernel.run("print(checksums())", timeout_s=TIMEOUT_S).stdout.splitlines()[-1]
    assert after == before, f"The restored values differ: {after} against {before}"
    print(f"After a crash, %ray_start takes {seconds:.1f} s, and the kernel has {size / 1e9:.2f} GB, with equal values")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave out the peers and plain pickle")
    alone = parser.parse_args().alone
    common.compile_bytecode()
    with common.user() as user:
        if not alone:
            peer, taking_stock = start_kishu(user)
            dill = dill_pause(user)
        (kernel, run), bare = with_checkpoints(user), user.new_kernel()
        seconds, idle, added = save_cost(kernel, f"SCALE = {SCALE}\n{CREATE}")
        print(f"The first save takes {seconds:.1f} s in the background, of a kernel of {idle / 1e9:.2f} GB")
        common.report("memory added by saving", [added / 1e6], [idle / 1e6], "MB", at_most=0.15)
        theirs = {}
        if not alone:
            kernel.run(DUMP, timeout_s=TIMEOUT_S)
            settle(kernel)
            peer.result(taking_stock, timeout_s=TIMEOUT_S)
            kishu = [timed(peer, cell) for cell in TOUCHES]
            peer.shutdown(now=True)
            print(f"dill.dump_module takes {dill:.1f} s; kishu takes {', '.join(f'{each:.1f}' for each in kishu)} s")
            theirs = {cell: min(dill, each) for cell, each in zip(TOUCHES, kishu, strict=True)}
        for cell in TOUCHES:
            pauses = []
            for _ in range(3):
                before = files(run)
                pauses.append(timed(kernel, cell))
                settle(kernel)
            if alone:
                print(f"pause after {cell}: {statistics.median(pauses):.3f} s")
            else:
                common.report(f"pause after {cell}", pauses, [theirs[cell]] * 3, "s", at_most=0.02)
            written = sum(size for path, size in files(run).items() if path not in before)
            common.report("  bytes rewritten", [written / 1e6], [sum(before.values()) / 1e6], "MB", at_most=0.02)
        rounds = [[[timed(each, f"x = {n}") * 1000 for each in (kernel, bare)] for n in range(30)] for _ in range(5)]
        ours, plain = ([statistics.median(pair[side] for pair in pairs) for pairs in rounds] for side in (0, 1))
        common.report("round trip of x = 1", ours, plain, "ms")
        crash_and_restore(kernel)
        user.close_kernels()
        if not alone:
            compare_restores(run, user.work / "plain.pickle")


if __name__ == "__main__":
    main()
