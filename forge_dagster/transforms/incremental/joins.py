"""Answers questions about the tree of joins in a template's FROM clause, which the code calls its `source`.

A join is *linear* in one side if each row of that side adds to the result regardless of the side's other rows. Then
the join of the side's added rows is exactly what is added to the result. `a LEFT JOIN b` is linear in `a` but not in
`b`, because the first match in `b` also removes the row that was padded with NULL.
"""

from collections.abc import Callable, Iterator

from forge_dagster.sql import nodes
from forge_dagster.sql.binding import hides_right_side, name_parts
from forge_dagster.sql.tree import Tree, conjuncts

#: The join types that can be built incrementally, and the sides in which each is linear.
_LINEAR_SIDES = {
    "INNER": ("left", "right"),
    "LEFT": ("left",),
    "RIGHT": ("right",),
    "SEMI": ("left",),
    "ANTI": ("left",),
    "FULL": (),
}
OTHER_SIDE = {"left": "right", "right": "left"}

#: The index of a slot, and the name of a column of its relation.
SlotColumn = tuple[int, str]


def linear_sides(join: Tree) -> tuple[str, ...]:
    return _LINEAR_SIDES.get(join["join_type"], ())


def walk_joins(source: Tree) -> Iterator[Tree]:
    """Yield the joins of a FROM clause, the outermost first."""
    if source["type"] == "JOIN":
        yield source
        yield from walk_joins(source["left"])
        yield from walk_joins(source["right"])


def leaves(source: Tree, visible_only: bool = False) -> Iterator[Tree]:
    """Yield what a FROM clause joins. `visible_only` leaves out the right sides of semi and anti joins."""
    if source["type"] != "JOIN":
        yield source
        return
    yield from leaves(source["left"], visible_only)
    if not (visible_only and hides_right_side(source)):
        yield from leaves(source["right"], visible_only)


def leaf_slots(source: Tree, visible_only: bool = False) -> list[int]:
    """Return the slots that a FROM clause joins. Any other slot of its SELECT is inside a subquery."""
    return [leaf["slot"] for leaf in leaves(source, visible_only) if leaf["type"] == "SLOT"]


def linear_slots(source: Tree) -> list[int]:
    """Return the slots in which the whole FROM clause is linear. A filter can be pushed down into these."""
    if source["type"] == "JOIN":
        return [slot for side in linear_sides(source) for slot in linear_slots(source[side])]
    return [source["slot"]] if source["type"] == "SLOT" else []


def names_in_conditions(source: Tree) -> set[str]:
    """Return the names, in lower case, in the ON and USING clauses of a FROM clause."""
    using = {name.lower() for join in walk_joins(source) for name in join.get("using_columns", ())}
    return using | name_parts(join.get("condition") for join in walk_joins(source))


def equal_columns(
    join: Tree, side: str, column_of: Callable[[Tree, Tree], SlotColumn | None]
) -> Iterator[tuple[SlotColumn, SlotColumn]]:
    """Yield each column of one side of a join, with the column of the other side that it must equal."""
    pairs = [(nodes.column(name), nodes.column(name)) for name in join.get("using_columns", ())]
    for part in conjuncts(join.get("condition")):
        if part["type"] == "COMPARE_EQUAL":
            pairs += [(part["left"], part["right"]), (part["right"], part["left"])]
    for one, other in pairs:
        column, partner = column_of(one, join[side]), column_of(other, join[OTHER_SIDE[side]])
        if column and partner:
            yield column, partner


def find_obstacle(source: Tree) -> str | None:
    """Name the first construct in a FROM clause whose change cannot be computed, if there is one."""
    for join in walk_joins(source):
        if join["ref_type"] not in ("REGULAR", "NATURAL", "CROSS"):
            return f"{join['ref_type']} JOIN"
        if join["join_type"] not in _LINEAR_SIDES:
            return f"{join['join_type']} JOIN"
        if join.get("alias"):
            return "a join with an alias"
    if any(leaf["type"] == "PIVOT" for leaf in leaves(source)):
        return "PIVOT or UNPIVOT"
    return None
