"""Notebooks written for stock Ray run unchanged after %ray_start."""

import textwrap

import pytest

from support.waiting import wait_for


@pytest.fixture
def kernel(shared):
    kernel = shared.kernel("--quiet --no-state")
    kernel.run("import os, sys, ray\ndef on_worker(f): return ray.get(ray.remote(f).remote())")
    yield kernel
    shared.close_kernels()


def test_init_in_its_usual_forms_uses_the_cluster_and_keeps_refs(kernel, shared):
    kernel.run("ref = ray.put('kept')")
    address = shared.record()["address"]
    for arguments in ("", "'auto'", "address='local'", repr(address), "ignore_reinit_error=True, num_cpus=2"):
        result = kernel.run(f"context = ray.init({arguments})")
        assert result.text == ""
        assert kernel.value("context.address_info['gcs_address']") == address
    notice = kernel.run("ray.init(num_cpus=8, include_dashboard=False, _temp_dir='/nowhere');").text
    assert "num_cpus, _temp_dir had no effect" in notice and "%ray_restart --num-cpus" in notice
    assert "bogus" in kernel.run("ray.init(bogus=1)", check=False).error
    assert kernel.run("ray.init(runtime_env={'env_vars': 5})", check=False).error
    assert kernel.value("ray.get(ref)") == "kept"


def test_init_applies_a_runtime_env_and_a_namespace(kernel, shared):
    (shared.work / "project").mkdir()
    (shared.work / "project" / "data.txt").write_text("uploaded")
    init = "ray.init(namespace='mine', runtime_env={'env_vars': {'A': '1'}, 'working_dir': 'project'});"
    kernel.run(init + "\nref = ray.put(7)")
    assert kernel.value("on_worker(lambda: [os.environ['A'], open('data.txt').read()])") == ["1", "uploaded"]
    kernel.run(init + "\nray.init();\n%ray_start --quiet")
    assert kernel.value("[ray.get(ref), ray.get_runtime_context().namespace]") == [7, "mine"]
    assert kernel.run("ray.init(runtime_env={'working_dir': 'missing'})", check=False).error
    assert kernel.value("on_worker(lambda: os.environ['A'])") == "1"


def test_py_modules_may_hold_a_module(kernel, tmp_path):
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped" / "__init__.py").touch()
    kernel.run(f"sys.path.append({str(tmp_path)!r})")
    kernel.run("import shipped\nray.init(runtime_env={'py_modules': [shipped]});")
    assert "py_modules_files" in kernel.value("on_worker(lambda: __import__('shipped').__file__)")


def test_a_refused_runtime_env_is_not_remembered(kernel):
    assert "refused" in kernel.run("""%ray_start --runtime-env '{"working_dir": "/nowhere"}'""", check=False).error
    kernel.run("%ray_start --quiet\nray.shutdown()")
    assert kernel.value("on_worker(lambda: 1)") == 1


def test_an_interrupt_during_the_import_of_ray_leaves_it_whole(shared):
    kernel = shared.new_kernel()
    kernel.run(
        """
        import os, signal, sys
        def interrupt(event, args, kernel=os.getpid()):
            if event == "import" and args[0] == "ray.actor" and os.getpid() == kernel:
                signal.raise_signal(signal.SIGINT)
        sys.addaudithook(interrupt)
        %load_ext ray_notebook
        """
    )
    assert "KeyboardInterrupt" in kernel.run("%ray_start --no-state", check=False).error
    kernel.run("%ray_start --quiet\nimport ray")
    assert kernel.value("ray.get(ray.put(1))") == 1


def test_a_relative_home_keeps_its_meaning_after_cd(shared):
    kernel = shared.kernel("--quiet --no-state", env={"RAY_NOTEBOOK_HOME": "../home"})
    kernel.run("%cd /\nimport ray_notebook")
    assert kernel.value("ray_notebook.status().state") == "running"


def test_waits_on_other_threads_keep_their_results_and_timeouts(kernel):
    kernel.run(
        """
        import time
        from concurrent.futures import ThreadPoolExecutor
        slow = ray.remote(num_cpus=0)(lambda seconds: time.sleep(seconds) or seconds)
        done, never = slow.remote(2.5), slow.remote(600)
        with ThreadPoolExecutor(4) as pool:
            calls = [
                pool.submit(ray.get, [done, done]),
                pool.submit(lambda: ray.wait([done, never])[0] == [done]),
                pool.submit(lambda: ray.wait([never], timeout=1.5)[0]),
                pool.submit(ray.get, never, timeout=1.5),
            ]
        """
    )
    assert kernel.value("[call.result() for call in calls[:3]]") == [[2.5, 2.5], True, []]
    assert kernel.value("type(calls[3].exception()).__name__") == "GetTimeoutError"


def test_shutdown_disconnects_and_the_next_call_comes_back_to_the_same_cluster(kernel, shared):
    kernel.run("with ray.init(namespace='brief'): pass")
    assert kernel.value("ray.is_initialized()") is False
    assert kernel.value("on_worker(lambda: ray.get_runtime_context().gcs_address)") == shared.record()["address"]
    assert kernel.value("ray.get_runtime_context().namespace") == "ray-notebook"
    kernel.run("ray.shutdown(); ray.shutdown(); ray.init(num_cpus=2);")
    assert kernel.value("on_worker(lambda: 1)") == 1


def test_it_works_when_ray_was_imported_first(shared):
    kernel = shared.new_kernel()
    kernel.run("import ray\nfrom ray import get, init\n@ray.remote\ndef f(): return 5")
    kernel.run("%load_ext ray_notebook\n%ray_start --quiet --no-state")
    assert kernel.value("get(f.remote())") == 5
    kernel.run("init(num_cpus=4)")
    assert kernel.value("get(f.remote())") == 5


def test_each_notebooks_workers_see_its_folder_and_environment(shared, tmp_path):
    kernels = {}
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"NAME = {name!r}")
        kernels[name] = shared.kernel("--quiet --no-state", cwd=tmp_path / name, env={f"ONLY_{name}": "1"})
    for name, kernel in kernels.items():
        kernel.run(
            f"import os, ray\nos.environ['LATE'] = {name!r}\n"
            "@ray.remote\ndef look():\n    import helper\n"
            "    return [os.getcwd(), helper.NAME, os.environ['LATE'], [v for v in os.environ if 'ONLY_' in v]]\n"
            "seen = ray.get(look.remote())"
        )
        assert kernel.value("seen") == [str(tmp_path / name), name, name, [f"ONLY_{name}"]]
    shared.close_kernels()


def test_running_workers_import_whatever_the_kernel_can(kernel, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "added.py").write_text("def f(): return 'added'")
    (tmp_path / "far-away.py").write_text("def f(): return 'by path'")
    kernel.run("ray.get([ray.remote(lambda: __import__('time').sleep(0.2)).remote() for _ in range(2)]);")
    kernel.run(
        f"""
        import importlib.util
        sys.path.append({str(tmp_path / "lib")!r})
        import added
        spec = importlib.util.spec_from_file_location('far', {str(tmp_path / "far-away.py")!r})
        far = sys.modules['far'] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(far)
        """
    )
    assert kernel.value("on_worker(lambda: [added.f(), far.f()])") == ["added", "by path"]


def test_a_file_named_like_a_library_does_not_break_the_workers(shared, tmp_path):
    kernel = shared.kernel("--quiet --no-state", cwd=tmp_path)
    for name in ("random", "json", "yaml", "socket"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('shadowed')")
    assert kernel.value("[ray := __import__('ray')] and ray.get(ray.remote(lambda: 3).remote())") == 3


def test_prints_of_workers_reach_the_running_cell(kernel, tmp_path):
    kernel.run("x = 1")
    cell = kernel.send(
        f"on_worker(lambda: print('hello from afar'))\n"
        f"while not os.path.exists({str(tmp_path / 'seen')!r}): __import__('time').sleep(0.05)"
    )
    wait_for(lambda: "hello from afar" in kernel.so_far(cell).stdout)
    (tmp_path / "seen").touch()
    assert kernel.result(cell).error is None


def test_a_script_finds_the_same_cluster_and_none_of_the_guard(kernel, shared):
    (shared.work / "sub").mkdir()
    (shared.work / "sub" / "script.py").write_text(
        textwrap.dedent("""
            import os, sys, ray
            if sys.argv[1] == "sized":
                ray.init(num_cpus=64)
            assert "RAY_RAYLET_PID" not in os.environ and not [v for v in os.environ if "reconnect" in v]
            where = ray.get(ray.remote(lambda: os.getcwd()).remote())
            print("found", ray.get_runtime_context().gcs_address, os.path.basename(where))
        """)
    )
    for form in ("sized", "implicit"):
        assert f"found {shared.record()['address']} sub" in kernel.run(f"!cd sub && python script.py {form}").text


@pytest.mark.extended
def test_another_address_goes_to_stock_ray(kernel, user):
    user.cli("start", "--num-cpus", "1", "--object-store-memory", "100MB")
    other = user.record()
    kernel.run(
        "ray.shutdown()\n"
        f"os.environ.update(RAY_AUTH_TOKEN_PATH={other['temp_dir'] + '/token'!r})\n"
        f"ray.init({other['address']!r});"
    )
    assert kernel.value("ray.cluster_resources()['CPU']") == 1
    fail = "failed = ray.remote(lambda: 1 / 0).remote(); ray.wait([failed]);"
    assert "%ray_inspect" not in kernel.run(fail).text  # That command could not show the error.
    kernel.run("ray.shutdown(); ray.init();")
    assert kernel.value("ray.cluster_resources()['CPU']") == 2
    assert "%ray_inspect errors" in kernel.run(fail).text
