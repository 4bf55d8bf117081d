"""The one exception that rnnlm raises on purpose."""


class UserError(Exception):
    """A mistake in flags or files. The message is one line: the cause, and the way out."""
