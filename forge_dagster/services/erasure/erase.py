"""`forge erase`: erases objects or rows of a source for good, tells beforehand what that changes, and lifts the ban."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, TableName, find_name
from forge_dagster.core.tables import InferredSchema, TableState
from forge_dagster.core.wording import pluralize, suggest
from forge_dagster.erasure.run import Cleaning, finish, whole_store
from forge_dagster.erasure.targets import Targets
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.suppression import RowScope
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.suppression import key_scope
from forge_dagster.services.erasure.records import Found, find_link_records, find_records, states_of_type
from forge_dagster.services.erasure.report import report_on
from forge_dagster.services.erasure.rows import RowFinder
from forge_dagster.services.results import ErasureReport
from forge_dagster.services.session import Session, open_session
from forge_dagster.sql.column_lineage.queries import columns_used
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.keyed_hashes import keyed_hash_sql, text_table
from forge_dagster.store.history import History
from forge_dagster.store.records import PRODUCTION, Erasure, now

Progress = Callable[[str], None]


@dataclass(frozen=True)
class ErasureRequest:
    """Either a `type` with the `keys` of its objects, or a `source` with a condition on its rows."""

    type: str | None = None
    keys: Sequence[str] = ()
    source: str | None = None
    where: str | None = None
    reason: str = ""
    #: Whether to do the work in a temporary folder, only to report on it.
    dry_run: bool = False

    def __post_init__(self) -> None:
        of_objects, of_rows = [bool(self.type), bool(self.keys)], [bool(self.source), bool(self.where)]
        if sorted([sum(of_objects), sum(of_rows)]) != [0, 2]:
            raise InvalidError("An erasure needs either a type and a key, or both a source and a condition.")
        if not self.dry_run and not self.reason.strip():
            raise InvalidError("An erasure needs a reason.", hint="Say on whose request, without naming the person.")


@dataclass(frozen=True)
class _Plan:
    """What a request comes down to."""

    subject: str
    objects: int
    targets: Targets
    #: Sentences about what stays.
    left: list[str]


def erase(workspace: Workspace, request: ErasureRequest, role: str | None, progress: Progress) -> ErasureReport:
    """Erase on all branches, whichever the workspace is on."""
    production = replace(workspace.on_branch(PRODUCTION), serving=None, compile_cache={})
    store = production.store
    if not store.database.exists():
        raise ForgeError("Nothing has been built, so there is nothing to erase.", code=ErrorCode.NOT_BUILT)
    if request.dry_run:
        with _planned(production, request, role, progress) as (engine, history, plan):
            engine.staging_prefix = engine.temporary_folder()
            cleaning = _clean(engine, history, plan, production.compiled(), progress)
            return report_on(engine, cleaning, None, plan.subject, plan.objects, plan.left, shows_names=role is None)

    finish_erasures(production, progress)
    with whole_store(store, progress) as branches:
        with _planned(production, request, role, progress) as (engine, history, plan):
            erasure = Erasure(
                len(store.erasures.all()) + 1,
                plan.subject,
                production.user_name,
                now(),
                request.reason,
                plan.objects,
                0,
            )
            store.erasures.begin(erasure, plan.targets.suppressions(engine, store.erasures.secret()))
            try:
                cleaning = _clean(engine, history, plan, production.compiled(), progress)
            except ForgeError as error:
                if not error.systemic:
                    store.erasures.cancel(erasure.id)
                raise
            report = report_on(
                engine, cleaning, erasure.id, plan.subject, plan.objects, plan.left, shows_names=role is None
            )
            cleaning.commit(erasure, lambda table: _may_keep_keys(production, table))
        progress("deleting the old files")
        finish(store, branches, erasure.id)
    if names := sorted(cleaning.to_build.get(PRODUCTION, set()) & production.compiled().steps.keys()):
        request_build = BuildRequest(
            [f"{production.compiled().manifest.nodes[name].dataset}+" for name in names], upstream=False
        )
        built = Build(replace(production, compile_cache=None), request_build, BuildHost(progress)).report()
        failed = [each.name for each in built.datasets if each.status in ("failed", "blocked")]
        report = replace(
            report,
            warnings=(*report.warnings, *(f"{name} could not be built again. Run forge build." for name in failed)),
        )
    return report


def _may_keep_keys(workspace: Workspace, table: str) -> bool:
    """The change feed needs the keys of erased objects. They are kept only for somebody, and only if not marked."""
    compiled = workspace.compiled()
    has_readers = any(token.status == "active" for token in workspace.store.tokens.all())
    model = getattr(compiled.steps.get(table), "model", None)
    return has_readers and model is not None and not compiled.lineage.markings.of_column(table, model.keys[0])


@contextmanager
def _planned(
    workspace: Workspace, request: ErasureRequest, role: str | None, progress: Progress
) -> Iterator[tuple[Engine, History, _Plan]]:
    with open_session(workspace, role) as session:
        progress("finding the rows")
        history = History(workspace.store)
        plan = _plan_objects if request.type else _plan_rows
        yield session.engine, history, plan(session, history, request)


def _clean(engine: Engine, history: History, plan: _Plan, compiled: CompiledProject, progress: Progress) -> Cleaning:
    progress("cleaning every state")
    cleaning = Cleaning(engine, history, plan.targets, compiled.steps, now())
    own = cleaning.tables.types.get(TableName.parse(plan.subject).name) if plan.objects else None
    if own and (others := len(own.records.also_gone)):
        message = f"Its rows are also behind {pluralize(others, 'other record')} of {own.name}, which would be lost."
        hint = "Nothing is erased. Choose the rows with --source and --where."
        raise ForgeError(message, hint=hint, code=ErrorCode.DECISION_REFUSED)
    return cleaning


def _table_of(history: History, type_: str) -> str:
    """Return the table of an object type that any branch has ever had."""
    tables = [table for table in map(TableName.parse, history.table_of.values()) if table.is_object_type]
    names = {table.name for table in tables}
    if (name := find_name(type_, names)) is None:
        message = f'There is no object type "{type_}".'
        raise InvalidError(message, hint=suggest(type_, names), code=ErrorCode.UNKNOWN_NAME, fields={"type": type_})
    return Namespace.OBJECTS.table(name)


def _plan_objects(session: Session, history: History, request: ErasureRequest) -> _Plan:
    engine, table = session.engine, _table_of(history, request.type or "")
    session.policy.require_erasure(table)
    states = states_of_type(engine, history, table)
    keys = list(dict.fromkeys(request.keys))
    found, model = find_records(states, keys), states[0].model
    targets = Targets(records={table: found.records}, keys={table: found.keys})
    # The caller's role limits what may be erased, and not how far the search goes.
    finder = RowFinder(session.unrestricted(), session.workspace.compiled(), model, targets)
    finder.add(states, found.records)
    for link in {name for name in history.table_of.values() if TableName.parse(name).is_link}:
        link_states = states_of_type(engine, history, link)
        if records := find_link_records(link_states, model.name, found):
            targets.records[link] = records
            finder.add(link_states, records)
    finder.add_identifiers(states[0], found.records)
    return _Plan(table, len(set(found.records.values())), targets, [*finder.left, *_doubts(states[0], found)])


def _doubts(published: PublishedType, found: Found) -> Iterator[str]:
    """Yield a warning if matching has not made up its mind whether other objects are the same."""
    if reviews := published.scan_pinned(published.model.side_table("reviews")):
        own = f"(FROM {text_table(published.engine, found.records)})"
        pairs = f"FROM ({reviews}) WHERE (left_record IN {own}) <> (right_record IN {own})"
        if count := published.engine.count(pairs):
            yield f"{pluralize(count, 'other object')} of the review queue may be the same, and would stay."


def _plan_rows(session: Session, history: History, request: ErasureRequest) -> _Plan:
    session.policy.require_unrestricted("erase the rows of a source")
    engine, given = session.engine, request.source or ""
    sources = {table.name for table in map(TableName.parse, history.table_of.values()) if table.is_raw}
    if (source := find_name(given, sources)) is None:
        message = f'No source "{given}" has taken a delivery.'
        raise InvalidError(message, hint=suggest(given, sources), code=ErrorCode.UNKNOWN_NAME, fields={"source": given})
    raw = Namespace.RAW.table(source)
    schema = InferredSchema(history.states_of(raw)[-1].columns)
    condition = Expression.parse(engine, request.where or "", Location("--where"), {})
    condition.validate_against(engine, raw, schema, condition=True)

    recipe = session.workspace.compiled().lineage.recipes.get(source)
    key = recipe.source.key if isinstance(recipe, SourceRecipe) else ()
    own_columns = [name for name in schema.columns if name not in RAW_COLUMNS]
    targets = Targets()
    for alternative in condition.alternatives(engine):
        used = columns_used(engine, alternative, schema.columns)
        # Whichever row has the same values in the condition's columns meets it too. A place in a file is no such value.
        is_by_values = used and not any(find_name(name, RAW_COLUMNS) for name in used)
        for names in filter(None, {tuple(key), tuple(used if is_by_values else key or own_columns)}):
            scope = RowScope(source, names)
            owned = targets.rows.setdefault(scope, {})
            for state in history.distinct_files(raw):
                if all(find_name(name, state.columns) for name in used):
                    owned |= dict.fromkeys(_values_where(engine, state, scope, alternative))
    if not any(targets.rows.values()):
        raise ForgeError(
            f"No row of {source} meets this condition.", hint="Nothing is erased.", code=ErrorCode.NOT_FOUND
        )
    return _Plan(source, 0, targets, [])


def _values_where(engine: Engine, raw: TableState, scope: RowScope, condition: str) -> list[str]:
    """Return the scope's columns as one text, for each raw row that meets a user's condition."""
    values = scope.text_sql({name: ident(name) for name in raw.columns})
    try:
        rows = engine.rows(f"SELECT DISTINCT {values} FROM ({engine.scan(raw)}) WHERE {condition}")
    except SqlError as error:
        if error.systemic:
            raise
        raise InvalidError(f"The condition fails on an earlier state: {error}") from None
    return [value for (value,) in rows if value is not None]


def lift(workspace: Workspace, erasure: int | None, type_: str | None, key: str | None, role: str | None) -> list[int]:
    """Let all that one erasure has removed arrive again, or one object of any. Return the ids of the erasures."""
    if (erasure is None) == (key is None) or (type_ is None) != (key is None):
        raise InvalidError("This needs either a type and a key, or the id of an erasure.")
    production = workspace.on_branch(PRODUCTION)
    store, log = production.store, production.store.erasures
    finish_erasures(production, lambda _: None)
    with store.locked(), open_session(production, role) as session:
        subjects: Sequence[tuple[int, int | None]]
        if type_ is None:
            session.policy.require_unrestricted("lift a whole erasure")
            subjects = [(each.id, None) for each in log.all() if each.id == erasure and log.digests(each.id)]
        else:
            table = session.tables.object_type(type_).model.table
            session.policy.require_erasure(table)
            digest = session.engine.value(f"SELECT {keyed_hash_sql(log.secret(), literal(key))}")
            subjects = log.subjects_with(key_scope(table), digest)
        if not subjects:
            what = f"Erasure {erasure}" if type_ is None else f"That {type_}"
            raise ForgeError(
                f"{what} is not kept out.", hint="forge.erasures lists the erasures.", code=ErrorCode.NOT_FOUND
            )
        for erasure_id, subject in subjects:
            log.lift(erasure_id, subject, production.user_name)
    return sorted({erasure_id for erasure_id, _ in subjects})
