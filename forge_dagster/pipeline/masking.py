"""Hides the values of marked columns in what a build stores and shows."""

MASK = "***"


def mask_if(value: str | None, hidden: bool) -> str | None:
    """Return the mask instead of a hidden value. NULL is masked too, or the mask would reveal who has a value."""
    return MASK if hidden else value


class MaskedColumns:
    """Tells a step which columns it must not quote in messages. This base class masks nothing.

    `lineage.markings.Markings` gives the answers for a real project, by following markings along the lineage.
    """

    @property
    def is_empty(self) -> bool:
        """Whether no column of the whole project is masked."""
        return True

    def of_column(self, table: str, name: str) -> frozenset[str]:
        """Return the markings because of which a column is masked."""
        return frozenset()

    def in_table(self, table: str) -> dict[str, frozenset[str]]:
        """Return a table's masked columns with their markings."""
        return {}
