"""Short words for an error, to be shown and stored. They hold no credential."""

from ray_notebook.checkpoints.serializers.credentials import redact


def describe(error: BaseException) -> str:
    """Return the type of an error and the first line of its message."""
    message = _first_line(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def message_of(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, or the type if it has no message."""
    return _first_line(error).rstrip(".") or type(error).__name__


def _first_line(error: BaseException) -> str:
    try:
        return redact(str(error).strip().partition("\n")[0][:200])
    except Exception:  # Its `__str__` is the user's code.
        return ""
