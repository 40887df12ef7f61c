"""The one family of exceptions that bad input raises."""


class Error(Exception):
    """Base of every error that bngraph raises on purpose."""


class RuleError(Error):
    """A mistake in a rule's definition. The message starts with its file and line."""


class OptionError(Error, ValueError):
    """An unknown, missing or ill-typed option."""


class ShapeError(Error, ValueError):
    """Arrays whose ranks or lengths do not fit the rule, or fail a `require`."""


class ArrayError(Error, TypeError):
    """An argument of the wrong kind, dtype or device, or one that cannot be written."""


class BackendError(Error, RuntimeError):
    """A back end cannot do its work: no driver, no compiler, no memory."""
