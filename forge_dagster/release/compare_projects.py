"""Compares a project before and after a change: its data, its check results and what it declares."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.signers import read_signers
from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import Namespace, TableName, unversioned
from forge_dagster.core.tables import VALID_RANGE_NOTE, TableState
from forge_dagster.ingest.source_step import SourceStep
from forge_dagster.lineage.impact import dataset_edges
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.pipeline.staleness import code_changes
from forge_dagster.pipeline.step import Transform
from forge_dagster.release.compare_objects import TypeComparison
from forge_dagster.release.compare_rows import RowComparison
from forge_dagster.release.report import CheckSummary, DatasetDiff, DatasetFailure, ExpectationDiff, SettingChange
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import CheckResult, Entry, now


@dataclass(frozen=True)
class BuiltProject:
    """One side of a comparison: a project's code, and the data that it has built."""

    compiled: CompiledProject
    head: Head


@dataclass(frozen=True)
class ProjectComparison:
    """Computes the parts of a `DiffReport`. Each public member gives the report's field of the same name."""

    engine: Engine
    ledger: Ledger
    before: BuiltProject
    after: BuiltProject
    progress: Callable[[str], None]
    #: The views whose query fails on production's rows. `datasets` fills this.
    _failing_views: list[str] = field(default_factory=list)

    # Rows

    @cached_property
    def datasets(self) -> list[DatasetDiff]:
        """The datasets whose rows, columns or objects differ."""
        old, new = self.before.head.states, self.after.head.states
        diffs = []
        for name in dict.fromkeys([*self.after.compiled.manifest.nodes, *old]):
            if not _is_reported(name) or old.get(name) == new.get(name):
                continue
            self.progress(f"comparing {name}")
            with self.engine.scratch():
                diff = self._compare_dataset(name, old.get(name), new.get(name))
                diffs.append(diff)
                if not diff.rows_differ:
                    diffs.extend(self._compare_views(name))
        return [diff for diff in diffs if diff.differs]

    def _compare_dataset(self, name: str, old: TableState | None, new: TableState | None) -> DatasetDiff:
        try:
            old = self._stored(name, old)
        except ForgeError as error:
            if error.systemic:
                raise
            # The change may be what mends it.
            self._failing_views.append(name)
            old = None
        new = self._stored(name, new)
        if old is None and new is None:
            return DatasetDiff(name, "removed", 0, 0)
        object_states = [state for state in (old, new) if state and is_object_state(state)]
        types = [PublishedType(self.engine, self.ledger, state) for state in object_states]
        rows = RowComparison(
            self.engine,
            old or empty_state({}, None),
            new or empty_state({}, None),
            is_masked=partial(self._is_masked, name),
            geometries={prop.name for type_ in types for prop in type_.model.slots if prop.property_type.is_wkb},
        )
        if not old or not new:
            return rows.diff_of_one_side(name)
        if old.version == new.version:
            diff = DatasetDiff(name, "changed", old.rows, new.rows)
        else:
            diff = rows.diff(name, self._key_columns(name))
        if len(types) < 2:
            return diff
        old_type, new_type = types
        old_markings, new_markings = self._masked_columns
        masks = mask_of_type(old_markings, old_type.model), mask_of_type(new_markings, new_type.model)
        return replace(diff, objects=TypeComparison(old_type, new_type, masks).effects())

    def _stored(self, name: str, state: TableState | None) -> TableState | None:
        """Compute the rows of a view once, so that they can be counted and compared like those of a table."""
        if state is None or not state.view:
            return state
        try:
            return replace(TableWriter(self.engine, name).rewrite(self.engine.scan(state), None), version=state.version)
        except SqlError as error:
            if error.systemic:
                raise
            # Its text may quote marked values.
            message = f"The view {name} cannot be compared. {error.redacted or error}"
            raise ForgeError(
                message, hint=f'forge query "FROM {name}" shows the whole error.', code=error.code
            ) from None

    def _compare_views(self, name: str) -> Iterator[DatasetDiff]:
        """Compare a source's history or a type's old versions, which may differ although the dataset's rows do not."""
        instant = now()
        old_queries = ReadableTables(self.engine, self.ledger, PointInTime(self.before.head, instant, instant)).queries
        new_queries = ReadableTables(self.engine, self.ledger, PointInTime(self.after.head, instant, instant)).queries
        for view in new_queries:
            if view == name or view not in old_queries or _dataset_of(view) != name:
                continue
            writer = TableWriter(self.engine, view)
            try:
                old = writer.rewrite(old_queries[view](), None)
                new = writer.rewrite(new_queries[view](), None)
            except SqlError as error:
                if error.systemic:
                    raise
                # A migration's `backward` that fails on an object already shows in the type's expectations.
                continue
            key = self._key_columns(name)
            if TableName.parse(view).namespace is Namespace.HISTORY:
                key = (*key, "_from")
            yield RowComparison(self.engine, old, new, partial(self._is_masked, view)).diff(view, key)

    def _key_columns(self, name: str) -> tuple[str, ...]:
        """Return the columns by which a dataset's rows are matched: the new code's key, or else the old code's."""
        for side in (self.after, self.before):
            step = side.compiled.steps.get(name)
            if step is None:
                continue
            if isinstance(step.recipe, TypeModel):
                return step.recipe.keys
            if step.spec.key:
                return step.spec.key
            if isinstance(step, SourceStep) and step.source.key:
                return step.source.key
            if TableName.parse(name).is_link:
                # A link that comes from a reference has no columns but its two ends.
                return LINK_ENDS
        return ()

    @cached_property
    def _masked_columns(self) -> tuple[Markings, Markings]:
        """The masked columns of the old side and of the new. A change cannot reveal a value by removing a marking."""
        old, new = self.before.compiled, self.after.compiled
        return old.lineage.merge_markings(old.masked_columns, new.lineage, new.masked_columns), new.masked_columns

    def _is_masked(self, table: str, column: str) -> bool:
        return any(markings.of_column(table, column) for markings in self._masked_columns)

    # Failures and expectations

    @property
    def failures(self) -> list[DatasetFailure]:
        """The datasets that could not be built. A helper step's failure shows as that of its dataset."""
        failures = []
        for name, node in self.after.compiled.manifest.nodes.items():
            old, new = self.before.head.latest.get(name), self.after.head.latest.get(name)
            if node.helper_for or new is None or new.status not in ("failed", "blocked"):
                continue
            known = old is not None and (old.status, old.attempt, old.error) == (new.status, new.attempt, new.error)
            failures.append(DatasetFailure(name, new.error or f"{new.reason}.", known))
        return failures

    @property
    def expectations(self) -> list[ExpectationDiff]:
        """The expectations that the change has checked again or removed."""
        diffs = []
        for name, node in self.after.compiled.manifest.nodes.items():
            entry = self.after.head.latest.get(name)
            if entry is None or entry.id <= self.before.head.entry:
                continue
            old, new = _checks_by_name(self.before.head.latest.get(name)), _checks_by_name(entry)
            declared = {check.name for check in node.checks}
            removed = [check for check in old if check not in declared]
            diffs += [_compare_check(name, check, old.get(check), new.get(check)) for check in (*new, *removed)]
        return diffs

    # Code

    @cached_property
    def _with_changed_code(self) -> list[str]:
        nodes = self.after.compiled.manifest.nodes
        return [name for name, node in nodes.items() if code_changes(node, self.before.head)]

    @property
    def untested(self) -> list[str]:
        """The changed transforms that have no unit test."""
        steps = (self.after.compiled.steps[name] for name in self._with_changed_code)
        return [step.name for step in steps if isinstance(step, Transform) and not step.spec.tests]

    @property
    def unchanged(self) -> list[str]:
        """The datasets whose new code gives the same rows."""
        reported = {*self._affected, *(failure.dataset for failure in self.failures)}
        return [name for name in self._with_changed_code if _is_reported(name) and name not in reported]

    @property
    def notes(self) -> list[str]:
        failing = [
            f"The view {name} fails in production, so none of its rows are compared." for name in self._failing_views
        ]
        return failing + [
            f"The rules of {name} have changed. It is compared as it holds now, and may differ at other valid times."
            for name in self._types_that_may_differ_at_other_times
        ]

    @cached_property
    def _types_that_may_differ_at_other_times(self) -> list[str]:
        """The types whose resolution rules have changed, and whose objects depend on the valid time."""
        names = []
        for name in self._with_changed_code:
            old, new = self.before.head.states.get(name), self.after.head.states.get(name)
            if not old or not new or not is_object_state(old):
                continue
            if any(new.notes[VALID_RANGE_NOTE]) and _resolution_rules(old) != _resolution_rules(new):
                names.append(name)
        return names

    @property
    def parameters(self) -> list[SettingChange]:
        return _changed_settings(_parameter_texts(self.before.compiled), _parameter_texts(self.after.compiled))

    @property
    def access(self) -> list[SettingChange]:
        return _changed_settings(_access_settings(self.before.compiled), _access_settings(self.after.compiled))

    # What depends on the change

    @property
    def dependents(self) -> list[str]:
        return [name for name in self.after.compiled.manifest.nodes if name in self._downstream and _is_reported(name)]

    @property
    def queries(self) -> list[str]:
        return self._affected_consumers("query", _query_definitions)

    @property
    def actions(self) -> list[str]:
        return self._affected_consumers("action", _action_definitions)

    def _affected_consumers(self, kind: str, definitions: Callable[[CompiledProject], dict[str, object]]) -> list[str]:
        """Return the named queries or actions that have changed, or that depend on an affected dataset."""
        old, new = definitions(self.before.compiled), definitions(self.after.compiled)
        return sorted(
            name for name in {*old, *new} if f"{kind} {name}" in self._downstream or old.get(name) != new.get(name)
        )

    @property
    def _affected(self) -> list[str]:
        """The datasets that differ, or may differ at another valid time."""
        return [*(_dataset_of(diff.name) for diff in self.datasets), *self._types_that_may_differ_at_other_times]

    @cached_property
    def _downstream(self) -> set[str]:
        """Everything that depends on a dataset that is affected or newly fails, in the old graph or the new."""
        children: dict[str, set[str]] = {}
        for side in (self.after, self.before):
            for edge in dataset_edges(side.compiled.lineage):
                children.setdefault(str(edge["from"]), set()).add(str(edge["to"]))
        pending = [*self._affected, *(failure.dataset for failure in self.failures if not failure.known)]
        reached: set[str] = set()
        while pending:
            unseen = children.get(pending.pop(), set()) - reached
            reached |= unseen
            pending += unseen
        return reached


def _is_reported(table: str) -> bool:
    """Return whether a table is a dataset of its own, and not a private table or another view of a dataset."""
    name = TableName.parse(table)
    return not name.is_private and not name.is_raw and _dataset_of(table) == table


def _dataset_of(table: str) -> str:
    """Return `orders` for `history.orders`, `objects.Part` for `objects.Part@1`, and any other name unchanged."""
    name = TableName.parse(table)
    return name.name if name.namespace is Namespace.HISTORY else unversioned(table)


def _checks_by_name(entry: Entry | None) -> dict[str, CheckResult]:
    return {check.name: check for check in entry.checks} if entry else {}


def _compare_check(dataset: str, name: str, old: CheckResult | None, new: CheckResult | None) -> ExpectationDiff:
    failed = new if new and not new.passed else None
    return ExpectationDiff(
        dataset,
        name,
        before=_summarize_check(old),
        after=_summarize_check(new),
        redefined=bool(old and new and old.basis["expectation"] != new.basis["expectation"]),
        detail=failed.detail if failed else "",
        sample=failed.sample if failed else [],
    )


def _summarize_check(check: CheckResult | None) -> CheckSummary | None:
    return CheckSummary(check.severity, check.passed, check.failing_rows) if check else None


def _resolution_rules(state: TableState) -> object:
    """Return the parts of a type that decide how its records become objects, as a value to compare."""
    model = TypeModel.model_validate(state.notes["model"])
    return [(prop.name, prop.resolve, prop.leading) for prop in model.slots], model.derivation, model.constraints


def _query_definitions(compiled: CompiledProject) -> dict[str, object]:
    """Return each named query's SQL, with the project's parameters filled in."""
    return {name: query.sql for name, query in compiled.consumers.queries.items()}


def _action_definitions(compiled: CompiledProject) -> dict[str, object]:
    """Return each action's declaration and its SQL, with the project's parameters filled in."""
    actions = compiled.consumers.actions
    return {name: (action.spec.model_dump(), action.values, action.when) for name, action in actions.items()}


def _changed_settings(before: Mapping[str, str], after: Mapping[str, str]) -> list[SettingChange]:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [SettingChange(name, before.get(name), after.get(name)) for name in names]


def _parameter_texts(compiled: CompiledProject) -> dict[str, str]:
    return {name: _as_text(value) for name, value in compiled.parameters.items()}


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, list | dict | bool) else str(value)


def _access_settings(compiled: CompiledProject) -> dict[str, str]:
    """Return the settings that decide who may see and do what, under names that a reviewer can read."""
    config = compiled.config
    settings: dict[str, list[str]] = {"unmasked_in_reports": list(config.unmasked_in_reports)}
    for label, marks in (("markings of", compiled.lineage.marks), ("unmark of", compiled.lineage.unmarks)):
        for column, marking in marks:
            if _is_reported(column.table):
                settings.setdefault(f"{label} {column}", []).append(marking)
    for name, role in compiled.consumers.roles.items():
        settings[f"role {name}"] = [*role.spec.objects, *role.spec.markings]
    if config.mainline:
        settings["mainline"] = [config.mainline]
    if review := config.review:
        settings["approvers"] = list(review.approvers)
        settings["mergers"] = list(review.mergers)
        if review.protected_branch:
            settings["protected_branch"] = [review.protected_branch]
        for person, key in read_signers(compiled.folder, review):
            settings.setdefault(f"keys of {person}", []).append(f"digest {digest(key)[:12]}")
    return {name: ", ".join(sorted(set(values))) for name, values in settings.items() if values}
