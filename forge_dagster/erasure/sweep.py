"""The last stage of an erasure: deletes every file that the ledger no longer refers to. It is safe to repeat."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

from forge_dagster.store.integrity import lookup_file_of
from forge_dagster.store.ledger.rewriting import recorded_deliveries, recorded_fetches, recorded_states
from forge_dagster.store.store import Store
from forge_dagster.store.table_files import unused_table_files

_RAW_FILE = re.compile(r"(^|/)deliveries/\w\w/\w+$")
#: The first fields of `DiffReport.to_json`. A delivery of JSON may well begin with a branch, but not with all three.
_REPORT_START = re.compile(rb'\{\s*"branch": ".*",\s*"commit": "[0-9a-f]{40,64}",\s*"dirty": ')
_DRAFT = re.compile(r"(^|/)drafts/")


def sweep(store: Store, branches: Sequence[Store]) -> None:
    """Delete the old files and caches. The caller must hold the locks of production and of these data branches."""
    for branch in branches:
        branch.forget_catalog()
    paths = dict(store.warehouse.list_files())
    drafts = [path for path in paths if _DRAFT.search(path) and not path.startswith(("datasets/", "raw/"))]
    unnamed = [path for path in unnamed_raw_files(store, paths) if not is_approval_report(store, path)]
    store.warehouse.remove([*unused_table_files(store, paths), *drafts, *unnamed])
    if store.has_catalog():
        for error in store.update_catalog(store.ledger.head()).values():
            raise error
        store.mirror.remove_expired(store.ledger.mirrored_tables(), dict(store.warehouse.list_files()))
    for each in (store, *branches):
        shutil.rmtree(each.scratch_folder, ignore_errors=True)
        for file in each.branch_cache_folder.glob("*.json"):
            file.unlink()
    store.database.wipe_free_space()


def unnamed_raw_files(store: Store, paths: Iterable[str]) -> Iterator[str]:
    """Yield the files of the raw zones that belong to no delivery, fetch, lookup table or release."""
    named = {delivery.kept_sha256 for _, delivery in recorded_deliveries(store.database).values()}
    named |= {fetch.sha256 for fetch in recorded_fetches(store.database)}
    named |= {release.archive for release in store.ledger.releases()}
    named |= {lookup_file_of(each.state) for each in recorded_states(store.database) if each.state}
    return (path for path in paths if _RAW_FILE.search(path) and path.rpartition("/")[2] not in named)


def is_approval_report(store: Store, path: str) -> bool:
    """Return whether a file is the diff that somebody has approved. Only a signed tag in Git names such a file."""
    with store.warehouse.open(path) as file:
        return _REPORT_START.match(file.read(1000)) is not None
