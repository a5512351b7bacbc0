"""Keeps native code from hanging the check, and from burying its report."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def time_limit(seconds: float, last_words: Callable[[], None]) -> Iterator[None]:
    """Ends the process if the block takes longer: a wait in native code cannot be interrupted."""

    def expire() -> None:
        try:
            last_words()
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def native_logs_hidden() -> Iterator[None]:
    """Drops what C++ writes to standard error, unless the user has asked for it."""
    if "TORCH_CPP_LOG_LEVEL" in os.environ:
        yield
        return
    sys.stderr.flush()
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as real:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real if sys.stderr is sys.__stderr__ else sys.stderr):
                yield
        finally:
            os.dup2(real.fileno(), 2)
