"""Ray removes the handlers of fatal signals as it disconnects."""


def test_a_crash_after_a_second_connection_has_its_stack(shared):
    kernel = shared.kernel("--quiet")
    kernel.run("import ray\nray.shutdown()\nray.init()")
    kernel.crash()
    assert "in string_at" in kernel.run("%load_ext ray_notebook\n%ray_start").text
