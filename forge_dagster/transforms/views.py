"""Views: SQL transforms whose rows are not stored.

A view is built like any other step, but its state has no files. It holds the view's query, and the states of the stored
tables beneath it. So it can be read at any time that the ledger knows, and if it fails a check, its readers go on
reading the last good one. To lineage, markings and unit tests it is a table like any other.

Only the build of a SQL transform looks into a view. It puts the view's query before its own, and reads the tables
beneath. Their changes then reach it as if the user had written one query:

    WITH "slim" AS NOT MATERIALIZED (SELECT customer, amount FROM orders)
    SELECT customer, sum(amount) FROM slim GROUP BY ALL
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forge_dagster.core.digest import digest
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import States, TableState, View, ViewQuery
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.engine import Engine, with_clause_sql
from forge_dagster.sql.text import splice, tokens
from forge_dagster.sql.tree import Tree, ctes, parse, render, rewrite, table_name
from forge_dagster.sql.writer import cast_columns_sql, empty_state, stored_columns


@dataclass(frozen=True)
class InlinedQuery:
    """A query with the views that it reads in its WITH clause, and the context in which to build it."""

    sql: str
    context: BuildContext
    #: The stored tables that it reads.
    inputs: tuple[str, ...]
    views: tuple[ViewQuery, ...] = ()
    #: The line of `sql` on which the reader's own text starts.
    first_line: int = 1
    #: If views keep it from being updated, completes "built in full because of ...".
    full_build_cause: str = ""

    def view_at(self, line: int) -> tuple[ViewQuery, int] | None:
        """Return the view that a line of `sql` belongs to, and the line within that view's query."""
        for view in self.views:
            if line <= (length := view.sql.count("\n")):
                return view, line
            line -= length
        return None


def combine(states: States, inputs: Sequence[str]) -> View | None:
    """Return all views among and beneath some inputs, and the stored tables that remain.

    Return None if a name would stand for two things. That happens when a view has failed a check, and so still reads
    an earlier state of a table than the other inputs do.
    """
    queries: dict[str, ViewQuery] = {}
    tables: dict[str, TableState] = {}
    for name in inputs:
        view = states[name].view or View((), {name: states[name]})
        if any(queries.setdefault(each.name, each).fingerprint != each.fingerprint for each in view.queries):
            return None
        if any(tables.setdefault(table, state).version != state.version for table, state in view.tables.items()):
            return None
    if any(find_name(name, tables) for name in queries):
        return None
    return View(tuple(queries.values()), tables)


def view_state(engine: Engine, query: ViewQuery, columns: Sequence[tuple[str, str]], beneath: View) -> TableState:
    """Return the state of a view whose query gives these columns. They get the types that a table would store."""
    stored = stored_columns(columns)
    sql = query.sql if stored == dict(columns) else cast_columns_sql(f"{query.sql}\n", columns)
    # A comment on the last line must not hide the closing bracket.
    query = replace(query, sql=f"{sql}\n", local_sql=_without_namespaces(engine, sql, beneath))
    view = View((*beneath.queries, query), {name: state.only_rows() for name, state in beneath.tables.items()})
    versions = sorted((name, state.version) for name, state in view.tables.items())
    return replace(empty_state(stored, None), view=view, version=digest(view.fingerprints, versions))


def inline_views(context: BuildContext, query: str, inputs: tuple[str, ...]) -> InlinedQuery:
    """Prepare the build of a query, some of whose inputs may be views now or may have been at its last build."""
    previous_inputs = context.previous_inputs
    if not any(states[name].view for states in (context.states, previous_inputs) if states for name in inputs):
        return InlinedQuery(query, context, inputs)
    current = combine(context.states, inputs)
    if current is None:
        return _with_stored_copies(context, query, inputs)

    cause, previous_tables = "", None
    if previous_inputs is not None:
        previous = combine(previous_inputs, inputs)
        if previous and previous.fingerprints == current.fingerprints:
            previous_tables = _whole_states(context, previous.tables)
        else:
            cause = "a change of the views that it reads"
    context = replace(
        context,
        states={**context.states, **_whole_states(context, current.tables)},
        previous_inputs=previous_tables,
        inlined_views=tuple(view.name for view in current.queries),
    )
    sql, first_line = _after_views(context.engine, current.queries, query)
    return InlinedQuery(sql, context, tuple(current.tables), current.queries, first_line, cause)


def stored_copy(context: BuildContext, name: str) -> TableState:
    """Write the rows of a view to files, which last until the step has been built."""
    return context.writer(name).rewrite(context.rows_sql(name), None)


def _with_stored_copies(context: BuildContext, query: str, inputs: tuple[str, ...]) -> InlinedQuery:
    copies = {name: stored_copy(context, name) for name in inputs if context.states[name].view}
    cause = "a view that is behind its other inputs" if context.previous_inputs is not None else ""
    context = replace(context, states={**context.states, **copies}, previous_inputs=None, rows_per_task=None)
    return InlinedQuery(query, context, inputs, full_build_cause=cause)


def _whole_states(context: BuildContext, tables: States) -> States:
    """Return the states of which a view keeps only the list of files. Updates also need their changes and bounds."""

    def whole(name: str, state: TableState) -> TableState:
        current = context.states.get(name)
        return current if current and current.version == state.version else context.store.ledger.state(state.id)

    return {name: whole(name, state) for name, state in tables.items()}


def _after_views(engine: Engine, views: Sequence[ViewQuery], query: str) -> tuple[str, int]:
    """Return a query with views before it, and the line on which its own text then starts."""
    if not views:
        return query, 1
    head = with_clause_sql({view.name: view.sql for view in views})
    first_line = head.count("\n") + 1
    (start, first_word), (_, second_word), *_ = [*tokens(query), (0, "")]
    if first_word in ("select", "from", "pivot", "unpivot"):
        return f"{head} {query}", first_line
    tree = parse(engine, query) if first_word == "with" and second_word != "recursive" else None
    if tree and not any(find_name(name, (view.name for view in views)) for name, _ in ctes(tree)):
        return f"{head}, {splice(query, {start: (len('with'), '')})}", first_line
    return f"{head} FROM ({query}\n)", first_line


def _without_namespaces(engine: Engine, query: str, beneath: View) -> str:
    """Turn `raw.orders` into `"raw.orders" AS orders`, which a CTE can stand for. Return "" if there is none."""
    dotted = [name for name in beneath.tables if "." in name]

    def rename(node: Tree) -> Tree | None:
        if node.get("type") != "BASE_TABLE" or not (table := find_name(table_name(node), dotted)):
            return None
        names = {"schema_name": "", "table_name": table, "qualified_name": {"path": [table]}}
        return {**node, **names, "alias": node["alias"] or node["table_name"]}

    tree = parse(engine, query) if dotted else None
    renamed = rewrite(tree, rename)
    return render(engine, renamed) if renamed != tree else ""
