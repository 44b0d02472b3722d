"""Lets `forge maintain` know who is reading on this machine, so that it leaves their files alone.

Each reader locks a file of its own. The system frees the lock of a process that is killed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from forge_dagster.core.tables import new_id
from forge_dagster.store.store import Store


def _folder(store: Store) -> Path:
    return store.cache_folder / "readers"


@contextmanager
def reading(store: Store) -> Iterator[None]:
    """Keep the files of every state that the block finds in the ledger."""
    with ExitStack() as held:
        # Nobody can remove files from a store that cannot be written either.
        with suppress(OSError):
            if store.folder.is_dir():
                path = _folder(store) / new_id()
                held.callback(_remove, path)
                held.enter_context(FileLock(path, thread_local=False))
        yield


def wait_for_readers(store: Store, seconds: float) -> bool:
    """Return whether all who are reading now have ended, waiting that long for each. Later ones do not count."""
    for path in list(_folder(store).glob("*")):
        try:
            with FileLock(path, timeout=seconds):
                _remove(path)
        except Timeout:
            return False
    return True


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
