"""Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that makes millions of objects that live on, which it would walk again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def skip_young_objects() -> None:
    """Makes all objects old without a walk. It puts off the next full collection, so it must be rare."""
    # A program's own frozen objects must stay so.
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
