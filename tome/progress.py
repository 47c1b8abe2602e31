"""Progress bars on standard error."""

import sys
import threading
from collections.abc import Collection, Iterable
from typing import Any

from tqdm import tqdm

from tome.distributed import is_primary_process
from tome.terminal import escape_controls

tqdm.set_lock(threading.RLock())  # the default is a multiprocessing lock, which starts a resource tracker process


def create_progress_bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Returns a bar that appears after 1 second, on process 0 only. It refreshes less often if stderr is not a TTY."""
    interval_seconds = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(
        desc=escape_controls(description),
        total=total,
        unit=unit,
        delay=1.0,
        mininterval=interval_seconds,
        maxinterval=10 * interval_seconds,
        dynamic_ncols=True,
        disable=not is_primary_process(),
        **options,
    )


def track_progress[T](items: Collection[T], description: str, unit: str) -> Iterable[T]:
    """Iterates over `items` with a progress bar that counts them in `unit`."""
    return create_progress_bar(description, len(items), unit, iterable=items)
