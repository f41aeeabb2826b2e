"""The exceptions that are shown as a sentence, without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


class Skip(Exception):
    """Raised by a workload whose point makes no sense here. The message is the row's reason."""


class Unpredictable(BaseException):
    """Why `estimate` has no figure. No `except Exception` in a workload can hide it."""
