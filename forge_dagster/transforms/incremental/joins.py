"""The shape of a FROM clause."""

from collections.abc import Callable, Iterator

from forge_dagster.sql import nodes
from forge_dagster.sql.tree import Tree

#: For each kind of join, the sides in which it is linear: each row adds to the result whatever that side's others.
LINEAR = {"INNER": ("left", "right"), "LEFT": ("left",), "RIGHT": ("right",), "SEMI": ("left",), "ANTI": ("left",)}
OTHER = {"left": "right", "right": "left"}

#: A slot, and one of its columns.
Column = tuple[int, str]


def linear_sides(join: Tree) -> tuple[str, ...]:
    return LINEAR.get(join["join_type"], ())


def joins(source: Tree) -> Iterator[Tree]:
    if source["type"] == "JOIN":
        yield source
        yield from joins(source["left"])
        yield from joins(source["right"])


def leaves(source: Tree, visible_only: bool = False) -> Iterator[Tree]:
    """The columns of the right side of a semi or anti join are not visible above it."""
    if source["type"] != "JOIN":
        yield source
        return
    yield from leaves(source["left"], visible_only)
    if not (visible_only and source["join_type"] in ("SEMI", "ANTI")):
        yield from leaves(source["right"], visible_only)


def leaf_slots(source: Tree, visible_only: bool = False) -> list[int]:
    return [leaf["slot"] for leaf in leaves(source, visible_only) if leaf["type"] == "SLOT"]


def linear_slots(source: Tree) -> list[int]:
    """Restricting one of these to some of its rows restricts the result to what those rows add to it."""
    if source["type"] == "JOIN":
        return [slot for side in linear_sides(source) for slot in linear_slots(source[side])]
    return [source["slot"]] if source["type"] == "SLOT" else []


def names_in_conditions(source: Tree) -> set[str]:
    names = {name for join in joins(source) for name in join.get("using_columns", ())}
    return {name.lower() for name in names} | nodes.column_names(join.get("condition") for join in joins(source))


def equalities(
    join: Tree, side: str, column_of: Callable[[Tree, Tree], Column | None]
) -> Iterator[tuple[Column, Column]]:
    """Each column of one side with the column of the other that it must equal."""
    pairs = [(nodes.column(name), nodes.column(name)) for name in join.get("using_columns", ())]
    for part in nodes.conjuncts(join.get("condition")):
        if part["type"] == "COMPARE_EQUAL":
            pairs += [(part["left"], part["right"]), (part["right"], part["left"])]
    for mine, theirs in pairs:
        own, partner = column_of(mine, join[side]), column_of(theirs, join[OTHER[side]])
        if own and partner:
            yield own, partner


def obstacle(source: Tree) -> str:
    for join in joins(source):
        if join["ref_type"] not in ("REGULAR", "NATURAL", "CROSS"):
            return f"{join['ref_type']} JOIN"
        if join["join_type"] not in (*LINEAR, "FULL"):
            return f"{join['join_type']} JOIN"
        if join.get("alias"):
            return "a join with an alias"
    return next(("PIVOT or UNPIVOT" for leaf in leaves(source) if leaf["type"] == "PIVOT"), "")
