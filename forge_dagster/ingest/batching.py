"""Decides which deliveries are loaded together, since each one that is loaded alone has a fixed cost.

Small CSV files that follow each other make a batch. It is loaded as a whole or not at all, and leaves the same rows and
records as its files would one by one. A batch that fails is halved, so that one odd file does not slow down the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from forge_dagster.core.errors import ForgeError
from forge_dagster.ingest.readers.batch import CannotBatchError
from forge_dagster.ingest.readers.cells import MAX_BYTES_FOR_BATCH
from forge_dagster.ingest.readers.formats import is_named_as_delimited
from forge_dagster.store.records import Delivery

#: Fewer files gain too little from an attempt that may fail.
MIN_FILES = 4
#: The cells of a batch are all held in memory.
MAX_FILES, MAX_BYTES = 1000, 4 << 20


def load_in_batches(
    deliveries: Iterable[Delivery],
    load_together: Callable[[Sequence[Delivery]], None],
    load_alone: Callable[[Delivery], None],
) -> None:
    """Load deliveries in their order. If `load_together` raises, it must not have changed anything."""

    def load(batch: Sequence[Delivery]) -> None:
        if len(batch) < MIN_FILES:
            for delivery in batch:
                load_alone(delivery)
        elif not _succeeds(load_together, batch):
            load(batch[: len(batch) // 2])
            load(batch[len(batch) // 2 :])

    for batch in _batches(deliveries):
        load(batch)


def _succeeds(load_together: Callable[[Sequence[Delivery]], None], batch: Sequence[Delivery]) -> bool:
    try:
        load_together(batch)
    except CannotBatchError:
        return False
    except ForgeError as error:
        if error.systemic:
            raise
        return False
    return True


def _batches(deliveries: Iterable[Delivery]) -> Iterator[list[Delivery]]:
    """Yield each run of small CSV files, which may be empty, and each other file by itself."""
    batch: list[Delivery] = []
    size = 0
    for delivery in deliveries:
        is_small = delivery.size <= MAX_BYTES_FOR_BATCH and is_named_as_delimited(delivery.path)
        if not is_small or len(batch) == MAX_FILES or size > MAX_BYTES:
            yield batch
            batch, size = [], 0
        if is_small:
            batch.append(delivery)
            size += delivery.size
        else:
            yield [delivery]
    yield batch
