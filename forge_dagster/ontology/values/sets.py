"""SQL for the values of a property with `many: true`.

They are a *set*: a sorted list without NULLs and without repeats. An object without any value has the empty list, so
that `len` and `list_contains` never give NULL. A record without any has NULL, as it does for every other property.
"""

from forge_dagster.core.tables import INTERNAL_PREFIX

#: The name of a lambda's parameter. It cannot be that of a user's column.
ELEMENT = f"{INTERNAL_PREFIX}element"
#: What stands between the values when a set is shown as one text.
SEPARATOR = "; "


def as_set_sql(values: str) -> str:
    """Return SQL for the set of the values in a list, which may be NULL."""
    return f"coalesce(list_sort(list_distinct({values})), [])"


def null_if_empty_sql(values: str) -> str:
    return f"if(len({values}) > 0, {values}, NULL)"


def transform_sql(values: str, result: str) -> str:
    """Return SQL for the list of `result`, which is SQL over `ELEMENT`, for each element of a list."""
    return f"list_transform({values}, lambda {ELEMENT}: {result})"


def filter_sql(values: str, condition: str) -> str:
    """Return SQL for the elements of a list that meet a condition, which is SQL over `ELEMENT`."""
    return f"list_filter({values}, lambda {ELEMENT}: {condition})"


def any_sql(values: str, condition: str) -> str:
    """Return the condition that some element of a list meets a condition, which is SQL over `ELEMENT`."""
    return f"(len({filter_sql(values, condition)}) > 0)"
