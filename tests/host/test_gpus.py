import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from ray_notebook.host import gpus
from ray_notebook.host.gpus import GpuSampler, inventory
from support import nvml
from support.waiting import wait_for


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def machine(libraries, tmp_path):
    return nvml.Machine(libraries, tmp_path)


@contextlib.contextmanager
def sampling(machine, **options):
    with contextlib.closing(GpuSampler(inventory(machine.environ()).gpus, machine.environ(), **options)) as s:
        yield s


def helpers():
    return [child for child in psutil.Process().children() if "nvml.py" in " ".join(child.cmdline())]


def test_no_driver_is_normal_and_starts_no_process(monkeypatch):
    if gpus._driver_likely(os.environ):
        pytest.skip("this machine has an NVIDIA driver")
    monkeypatch.setattr(subprocess, "Popen", None)
    found = inventory()
    assert (found.gpus, found.driver, found.fault) == ((), None, "")
    assert GpuSampler(found.gpus).sample() == ()


def test_a_library_with_no_driver_behind_it_is_normal_too(machine):
    found = inventory(machine.fail("init", nvml.NOT_LOADED).environ())
    assert (found.gpus, found.fault, found.reason) == ((), "", "No NVIDIA driver was found.")


def test_a_p100_on_an_old_driver(machine):
    machine.gpu("Tesla P100-PCIE-16GB", major=6, used=10**9, busy=35).fail("memory_v2", nvml.NO_FUNCTION)
    with sampling(machine) as sampler:
        (usage,) = sampler.sample(10)
    assert (usage.gpu.id, usage.gpu.name, usage.gpu.memory) == ("0", "Tesla P100-PCIE-16GB", 16 * 10**9)
    assert (usage.utilization, usage.memory_used) == (35, 1_400_000_000)


def test_two_t4s_are_sampled_apart_and_an_idle_one_uses_no_memory(machine):
    machine.gpu().gpu(used=3 * 10**9, busy=90).process(1, 4321, 3 * 10**9)
    with sampling(machine) as sampler:
        idle, busy = sampler.sample(10)
    assert (idle.utilization, idle.memory_used, idle.processes) == (0, 0, {})
    assert (busy.utilization, busy.memory_used, busy.processes) == (90, 3 * 10**9, {4321: 3 * 10**9})
    assert helpers() == []


def test_a_reordered_selection_samples_the_right_gpus(machine):
    environ = machine.gpu(busy=10).gpu(busy=20).gpu(busy=30).environ(CUDA_VISIBLE_DEVICES="2,0")
    with contextlib.closing(GpuSampler(inventory(environ).gpus, environ)) as sampler:
        assert [(usage.gpu.id, usage.utilization) for usage in sampler.sample(10)] == [("2", 30), ("0", 10)]


def test_mig_slices_are_named_by_uuid_and_have_no_utilization(machine):
    machine.driver("575.51").gpu("NVIDIA A100", major=8, mig=True).slice(0, 7).slice(0, 8)
    with sampling(machine) as sampler:
        usages = sampler.sample(10)
    assert [usage.gpu.id for usage in usages] == machine.uuids[1:]
    assert {(usage.gpu.memory, usage.utilization, usage.error) for usage in usages} == {(5 * 10**9, None, None)}


def test_wsl_gives_no_process_memory_and_may_garble_the_name(machine):
    machine.gpu(os.fsdecode(b"\xf8\x95\xa0"), major=8).process(0, 77, nvml.UNKNOWN_SIZE)
    with sampling(machine.fail("utilization", nvml.UNSUPPORTED)) as sampler:
        (usage,) = sampler.sample(10)
    assert (usage.gpu.name, usage.processes, usage.utilization) == ("NVIDIA GPU", {77: None}, None)


def test_wsls_library_is_found_off_the_loaders_path(machine, libraries, monkeypatch):
    monkeypatch.setattr(gpus, "_WSL_LIBRARIES", str(libraries))
    assert len(inventory(machine.gpu().environ(LD_LIBRARY_PATH="")).gpus) == 1


def test_unsupported_queries_are_not_zeros(machine):
    machine.gpu("NVIDIA GB10")
    for call in ("memory", "memory_v2", "utilization", "processes", "capability", "driver", "minor"):
        machine.fail(call, nvml.UNSUPPORTED)
    with sampling(machine) as sampler:
        (usage,) = sampler.sample(10)
    assert usage == gpus.GpuUsage(gpus.UsableGpu("0", 0, machine.uuids[0], "NVIDIA GB10", None))


def test_a_mismatch_of_driver_and_library_is_named_with_its_fix(machine):
    found = inventory(machine.gpu().fail("init", nvml.MISMATCH).environ())
    assert found.gpus == ()
    assert "version mismatch" in found.fault and "Restart the machine" in found.fault


def test_a_lost_gpu_is_named_and_the_other_is_used_by_uuid(machine):
    found = inventory(machine.gpu().gpu().fail("*", nvml.LOST, device=0).environ())
    assert [gpu.id for gpu in found.gpus] == [machine.uuids[1]]
    assert found.fault.startswith("GPU 0 is unusable: GPU is lost")


def test_a_gpu_that_the_job_may_not_use_is_not_numbered(machine):
    machine.gpu().gpu().fail("handle", nvml.FORBIDDEN, device=0)
    found = inventory(machine.environ(CUDA_VISIBLE_DEVICES="0"))
    assert ([gpu.uuid for gpu in found.gpus], found.fault) == ([machine.uuids[1]], "")


def test_a_gpu_that_is_lost_later_leaves_the_other_readable(machine):
    with sampling(machine.gpu().gpu(busy=5)) as sampler:
        sampler.sample(10)
        machine.fail("*", nvml.LOST, device=0)
        lost, other = sampler.sample(10)
    assert (lost.error, lost.memory_used, other.utilization) == ("GPU is lost", None, 5)


@pytest.mark.parametrize(("code", "words"), [(nvml.HANG, "no answer in 0.5 s"), (nvml.CRASH, "SIGSEGV")])
def test_discovery_outlives_a_call_that_hangs_or_crashes(machine, code, words):
    found = inventory(machine.gpu().fail("count", code).environ(), 0.5 if code == nvml.HANG else 10)
    assert found.gpus == () and words in found.fault
    wait_for(lambda: not helpers())


@pytest.mark.parametrize("code", [nvml.HANG, nvml.CRASH])
def test_sampling_reports_a_stuck_driver_and_recovers_with_it(machine, code):
    with sampling(machine.gpu(busy=50), patience_s=1) as sampler:
        assert sampler.sample(10)[0].utilization == 50
        machine.fail("utilization", code)
        wait_for(lambda: sampler.sample(0.01)[0].error)
        assert sampler.sample(0)[0].utilization is None
        machine.heal()
        wait_for(lambda: sampler.sample(0.5)[0].utilization == 50)
        assert len(helpers()) == 1


def test_the_caller_never_loads_nvml(machine):
    script = (
        "from ray_notebook.host.gpus import *; found = inventory(); GpuSampler(found.gpus).sample(10);"
        "maps = open('/proc/self/maps').read(); print(len(found.gpus), 'libnvidia' in maps, 'libcuda' in maps)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=machine.gpu().environ(), text=True)
    assert printed == "1 False False\n"
