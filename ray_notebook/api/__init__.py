"""This package holds what the fronts call: the public functions, the magics, the command line and the server's routes.

A front parses its input, calls a function here to read or change a cluster, job or checkpoint, and renders the
result. For parsing and rendering it also imports types, option definitions and views from the packages below. The
sidebar's start is the exception: `server/starting.py` runs the command line in the kernel's own Python.
"""

# The restore at the first cell after a crash comes through here, and through no magic.
import ray_notebook.host.same_release as _same_release  # noqa: F401
