"""Cells that several tests share."""

START = "%load_ext ray_notebook\n%ray_start"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
GATE = """
import os, time
class Gate:
    def __reduce__(self):
        while os.path.exists("gate"): time.sleep(0.01)
        return Gate, ()
gate = Gate()"""
"""A save that reads the variable `gate` waits for as long as the file `gate` exists."""


def in_task(kernel, expression, **options):
    kernel.run("import os, ray")
    task = f"ray.remote(lambda: {expression}).options(**{options!r})"
    return kernel.value(f"ray.get({task}.remote(), timeout=90)")


def refusal(kernel, cell=START):
    """The error of a cell that must fail, and leave the kernel alive with its variables."""
    kernel.run("precious = 42")
    result = kernel.run(cell, check=False)
    assert result.error, result.text
    assert kernel.value("precious") == 42
    return result.error
