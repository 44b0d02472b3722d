"""Answers questions about the tree of joins in a template's FROM clause, which the code calls its `source`.

A join is *linear* in one side if each row of that side adds to the result regardless of the side's other rows. Then
the join of the side's added rows is exactly what is added to the result. `a LEFT JOIN b` is linear in `a` but not in
`b`, because the first match in `b` also removes the row that was padded with NULL.
"""

from collections.abc import Callable, Iterator

from forge_dagster.sql import nodes
from forge_dagster.sql.binding import hides_right_side, name_parts
from forge_dagster.sql.tree import Tree, conjuncts, without_locations

#: The join types that can be built incrementally, and the sides in which each is linear.
_LINEAR_SIDES = {
    "INNER": ("left", "right"),
    "LEFT": ("left",),
    "RIGHT": ("right",),
    "SEMI": ("left",),
    "ANTI": ("left",),
    "FULL": (),
}
_ASOF_COMPARISONS = [
    f"COMPARE_{name}" for name in ("EQUAL", "LESSTHAN", "LESSTHANOREQUALTO", "GREATERTHAN", "GREATERTHANOREQUALTO")
]
OTHER_SIDE = {"left": "right", "right": "left"}

#: The index of a slot, and the name of a column of its relation.
SlotColumn = tuple[int, str]


def linear_sides(join: Tree) -> tuple[str, ...]:
    sides = _LINEAR_SIDES.get(join["join_type"], ())
    # An ASOF JOIN takes the nearest of its right side's rows, so each of them depends on the others.
    return tuple(side for side in sides if side == "left") if is_asof(join) else sides


def is_asof(join: Tree) -> bool:
    return bool(join["ref_type"] == "ASOF")


def is_asof_partner(source: Tree, slot: int) -> bool:
    """Return whether a slot is in the right side of an ASOF JOIN."""
    return any(is_asof(join) and slot in leaf_slots(join["right"]) for join in walk_joins(source))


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


def equal_pairs(condition: Tree | None) -> list[tuple[Tree, Tree]]:
    """Return the pairs of expressions that are equal wherever a condition holds, each in both orders.

    That includes `a = b` in `(a = b AND x) OR (a = b AND y)`.
    """
    pairs = []
    for part in conjuncts(condition):
        if part["type"] == "COMPARE_EQUAL":
            pairs += [(part["left"], part["right"]), (part["right"], part["left"])]
        elif part["type"] == "CONJUNCTION_OR":
            first, *others = (
                without_locations([list(pair) for pair in equal_pairs(each)]) for each in part["children"]
            )
            pairs += [tuple(pair) for pair in first if all(pair in other for other in others)]
    return pairs


def equal_columns(
    join: Tree, side: str, column_of: Callable[[Tree, Tree], SlotColumn | None]
) -> Iterator[tuple[SlotColumn, SlotColumn]]:
    """Yield each column of one side of a join, with the column of the other side that it must equal."""
    using = join.get("using_columns", [])
    # In an ASOF JOIN, the last of these columns is compared with >=.
    pairs = [(nodes.column(name), nodes.column(name)) for name in (using[:-1] if is_asof(join) else using)]
    for one, other in (*pairs, *equal_pairs(join.get("condition"))):
        column, partner = column_of(one, join[side]), column_of(other, join[OTHER_SIDE[side]])
        if column and partner:
            yield column, partner


def asof_columns(join: Tree, column_of: Callable[[Tree, Tree], SlotColumn | None]) -> Iterator[SlotColumn]:
    """Yield the columns of an ASOF JOIN's right side that are compared with the left side. It may miss some."""
    pairs = [(nodes.column(name), nodes.column(name)) for name in join["using_columns"]]
    for part in conjuncts(join["condition"]):
        if part["type"] in _ASOF_COMPARISONS:
            pairs += [(part["left"], part["right"]), (part["right"], part["left"])]
    for one, other in pairs:
        if (column := column_of(one, join["right"])) and column_of(other, join["left"]):
            yield column


def find_obstacle(source: Tree) -> str | None:
    """Name the first construct in a FROM clause whose change cannot be computed, if there is one."""
    for join in walk_joins(source):
        is_supported_asof = is_asof(join) and join["join_type"] not in ("RIGHT", "FULL")
        if join["ref_type"] not in ("REGULAR", "NATURAL", "CROSS") and not is_supported_asof:
            return f"{join['ref_type']} JOIN"
        if join["join_type"] not in _LINEAR_SIDES:
            return f"{join['join_type']} JOIN"
        if join.get("alias"):
            return "a join with an alias"
    if any(leaf["type"] == "PIVOT" for leaf in leaves(source)):
        return "PIVOT or UNPIVOT"
    return None
