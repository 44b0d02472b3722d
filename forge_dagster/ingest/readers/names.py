"""The names of a file's columns: as its header writes them, and as the source declares them."""

from collections import Counter
from collections.abc import Collection, Sequence

from forge_dagster.core.errors import Location
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ingest.readers.limits import validate_column_count

#: The columns that FORGE adds to raw tables and to history.
_RESERVED_NAMES = ("_file", "_line", "_arrived_at", "_delivery", "_from", "_to")
_WITHOUT_SEPARATORS = str.maketrans("", "", " _-.\t\r\n\u00a0")


def loose_name(name: str) -> str:
    """Return what `Order Id`, `orderId` and `order_id` have in common."""
    return name.lower().translate(_WITHOUT_SEPARATORS) or name


def clean_name(written: str) -> str:
    """Return a name without outer spaces. `_line` becomes `_line_1` and `_forge_x` `forge_x`, as FORGE uses those."""
    name = written.replace("\0", "").strip().lstrip("\ufeff")
    if name.lower() in _RESERVED_NAMES:
        name += "_1"
    if name.lower().startswith(INTERNAL_PREFIX):
        name = name.lstrip("_")
    return name


def clean_column_names(header: Sequence[str], location: Location) -> list[str]:
    """Return a distinct name for each cell of a header.

    An empty one becomes `column3`, after its position. The second `amount` becomes `amount_1`, as in DuckDB.
    """
    validate_column_count(len(header), location)
    names = [clean_name(written) or f"column{position}" for position, written in enumerate(header, 1)]
    taken = {name.lower() for name in names}
    # For each name that has been given out, the last number that was appended to it.
    last_numbers: dict[str, int] = {}
    for position, name in enumerate(names):
        key = name.lower()
        if key not in last_numbers:
            last_numbers[key] = 0
            continue
        while names[position].lower() in taken:
            last_numbers[key] += 1
            names[position] = f"{name}_{last_numbers[key]}"
        taken.add(names[position].lower())
    return names


def declared_spellings(names: Sequence[str], declared: Collection[str], *, loosely: bool = True) -> list[str]:
    """Return the names, each spelt as it is declared.

    Case never matters. With `loosely`, a declared name that is still missing also takes the one other name that
    differs from it only in separators.
    """
    by_lower = {name.lower(): name for name in declared}
    spelt = [by_lower.get(name.lower(), name) for name in names]
    missing = set(declared).difference(spelt)
    if not loosely or not missing:
        return spelt
    undeclared = Counter(loose_name(name) for name in spelt if name not in declared)
    wanted = Counter(map(loose_name, missing))
    matches = {loose_name(name): name for name in missing}
    matches = {key: name for key, name in matches.items() if undeclared[key] == wanted[key] == 1}
    return [name if name in declared else matches.get(loose_name(name), name) for name in spelt]
