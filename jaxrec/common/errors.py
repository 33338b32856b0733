"""The exceptions that the command line prints as one line, without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

MEMORY_HINT = (
    "Use a machine with more memory, less data, or a lower model.dim, train.batch_size or data.max_len in a new "
    "--workdir."
)
_RESUME_HINT = "run the same command again. Saved checkpoints and results are kept."
# For each pattern in an exception's text, the message to raise. `{detail}` is the text from the match onward.
_SYSTEM_ERROR_MESSAGES = {
    "No space left on device|Disk quota exceeded": "The disk is full ({detail}). Free disk space, and " + _RESUME_HINT,
    "File too large": (
        "The file system or `ulimit -f` limits a file's size ({detail}). Raise that limit, and " + _RESUME_HINT
    ),
    "Read-only file system": (
        "A directory is read-only ({detail}). Copy the run to a writable directory, or set TFDS_DATA_DIR to one."
    ),
    "Forbidden: (b/|http)|Anonymous caller|Invalid Credentials|does not have storage[.]": (
        "Cloud Storage denied access ({detail}). Log in with `gcloud auth application-default login`, as an account "
        "that has the role Storage Object User on the bucket."
    ),
    "Permission denied": "Access was denied ({detail}). Change the permissions, or use another directory.",
    "[Oo]ut of memory|MemoryError:|Cannot allocate memory|bad_alloc|RESOURCE_EXHAUSTED": (
        "The memory ran out ({detail}). " + MEMORY_HINT
    ),
}


class JaxrecError(Exception):
    """An error in the input or the environment. The message names the cause and how to fix it."""


class DivergenceError(JaxrecError):
    """The loss or the scores became NaN or infinite. A hyperparameter search continues with its next trial."""


@contextmanager
def translate_system_errors() -> Iterator[None]:
    """Converts disk, permission and memory errors to `JaxrecError`. Other exceptions propagate unchanged.

    Errors are recognized by their text, because Orbax, Polars and XLA each wrap the operating system's message in
    their own exception types.
    """
    try:
        yield
    except JaxrecError:
        raise
    except Exception as error:
        error_text = _format_error_chain(error)
        for pattern, message in _SYSTEM_ERROR_MESSAGES.items():
            if match := re.search(f"({pattern})[^\n\\[]{{0,200}}", error_text):
                raise JaxrecError(message.format(detail=match[0].strip(" .:"))) from None
        raise


def _format_error_chain(error: BaseException) -> str:
    """Returns a line for `error`, and for each exception that it wraps, as an asynchronous save's error may."""
    wrapped_errors = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
    if error.__cause__ is not None:
        wrapped_errors.append(error.__cause__)
    text = f"MemoryError: {error}" if isinstance(error, MemoryError) else str(error)
    return "\n".join([text, *map(_format_error_chain, wrapped_errors)])
