"""Decides which deliveries are first tried by a shortcut, which is faster but only works for faultless CSV files.

There are two. Small files that follow each other are converted in one batch, since each that is loaded alone has a
fixed cost. A large file is read on several threads. A shortcut loads all of its files or none, and leaves the same rows
and records as the ordinary way would. A batch that fails is halved, so that one odd file does not slow down the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from forge_dagster.core.errors import ForgeError
from forge_dagster.ingest.readers.cells import MAX_BYTES_FOR_BATCH
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.readers.formats import is_named_as_delimited
from forge_dagster.store.records import Delivery

#: Fewer small files, or one with fewer bytes, gain too little from an attempt that may fail.
MIN_FILES, MIN_LARGE_BYTES = 4, 16 << 20
#: The cells of a batch are all held in memory.
_MAX_BATCH_FILES, _MAX_BATCH_BYTES = 1000, 4 << 20


def load_with_shortcuts(
    deliveries: Iterable[Delivery],
    shortcut: Callable[[Sequence[Delivery]], None],
    ordinary_way: Callable[[Delivery], None],
) -> None:
    """Load deliveries in their order. If `shortcut` raises, it must not have changed anything."""

    def load(group: Sequence[Delivery]) -> None:
        if _is_worth_trying(group) and _succeeds(shortcut, group):
            return
        if len(group) == 1:
            ordinary_way(group[0])
        elif group:
            load(group[: len(group) // 2])
            load(group[len(group) // 2 :])

    for group in _groups(deliveries):
        load(group)


def _is_worth_trying(group: Sequence[Delivery]) -> bool:
    if len(group) == 1:
        return group[0].size >= MIN_LARGE_BYTES and is_named_as_delimited(group[0].path)
    return len(group) >= MIN_FILES


def _succeeds(shortcut: Callable[[Sequence[Delivery]], None], group: Sequence[Delivery]) -> bool:
    try:
        shortcut(group)
    except NoShortcutError:
        return False
    except ForgeError as error:
        if error.systemic:
            raise
        return False
    return True


def _groups(deliveries: Iterable[Delivery]) -> Iterator[list[Delivery]]:
    """Yield each run of small CSV files, which may be empty, and each other file by itself."""
    batch: list[Delivery] = []
    size = 0
    for delivery in deliveries:
        is_small = delivery.size <= MAX_BYTES_FOR_BATCH and is_named_as_delimited(delivery.path)
        if not is_small or len(batch) == _MAX_BATCH_FILES or size > _MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
        if is_small:
            batch.append(delivery)
            size += delivery.size
        else:
            yield [delivery]
    yield batch
