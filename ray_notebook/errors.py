"""Defines the base class of the errors that users see."""


class RayNotebookError(Exception):
    """An error that is meant for the user. Its message names the cause and the next step."""

    _shown_as = "RayNotebookError"  # Most subclasses are private, so their names would mean nothing to a user.

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("ray_notebook."):
            cls.__name__ = cls._shown_as  # Notebooks show this name. Pickles and logs use `__qualname__`.

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of a traceback through our own frames, which would only bury the message.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]
