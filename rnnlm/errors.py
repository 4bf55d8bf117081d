"""Failures that a user can mend."""


class UserError(Exception):
    """A mistake in flags or files. The message is one line: the cause, and the way out."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocators raise RuntimeError."""
    phrases = (
        "out of memory",
        "allocate memory",
        "not enough memory",
        "ALLOC_FAILED",
        "ALLOCATION_FAILED",
    )
    is_torch = isinstance(error, RuntimeError) and any(part in str(error) for part in phrases)
    return is_torch or isinstance(error, MemoryError)
