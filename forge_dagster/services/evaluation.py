"""`forge match evaluate`: measures a type's matching against true answers, at each of several thresholds.

For each threshold the stored edges are clustered as a build would, but without people's decisions. A pair counts as
merged if its records end up in one object, for whatever reason.
"""

from dataclasses import dataclass, replace

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list, pluralize, suggest
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.model import records_table
from forge_dagster.services.matching import stored_graph
from forge_dagster.services.results import MatchEvaluation, ThresholdQuality
from forge_dagster.services.session import Session, open_session
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import active_decisions

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999)


@dataclass(frozen=True)
class _LabelledPairs:
    """Answers for some pairs, in a table of `left_record`, `right_record` and `is_match`. Others do not count."""

    table: str

    @property
    def records_sql(self) -> str:
        return f"SELECT unnest([left_record, right_record]) FROM {self.table}"

    def count(self, engine: Engine, objects: str) -> tuple[int, int]:
        """Return how many matches and how many other pairs lie within the objects of a table of records."""
        [(matches, others)] = engine.rows(
            f"SELECT count(*) FILTER (is_match), count(*) FILTER (NOT is_match) FROM {self.table} "
            f"JOIN {objects} a ON a.record = left_record JOIN {objects} b ON b.record = right_record "
            "WHERE a.object = b.object"
        )
        return matches, others


@dataclass(frozen=True)
class _LabelledRecords:
    """Answers for all pairs of some records, in a table of each `record` with its true `cluster`."""

    table: str

    @property
    def records_sql(self) -> str:
        return f"SELECT record FROM {self.table}"

    def count(self, engine: Engine, objects: str) -> tuple[int, int]:
        def pairs_within(columns: str) -> int:
            sizes = f"SELECT count(*) AS n FROM {self.table} JOIN {objects} USING (record) GROUP BY {columns}"
            return int(engine.value(f"SELECT coalesce(sum(n * (n - 1) // 2), 0) FROM ({sizes})"))

        matches = pairs_within("object, cluster")
        return matches, pairs_within("object") - matches


_Labels = _LabelledPairs | _LabelledRecords


def evaluate_match(workspace: Workspace, type_: str, against: str | None, role: str | None) -> MatchEvaluation:
    with open_session(workspace, role) as session:
        return evaluate_in_session(session, type_, against)


def evaluate_in_session(session: Session, type_: str, against: str | None = None) -> MatchEvaluation:
    """Evaluate the published state of a type against a dataset, or against people's decisions if that is None."""
    engine, published = session.engine, session.tables.object_type(type_)
    name, table = published.model.name, published.model.table
    session.policy.require_record_names(table)
    graph, model = stored_graph(published, []), published.pinned_state(published.model.side_table("model"))
    if graph is None or graph.match is None or model is None:
        raise InvalidError(
            f"{name} has no identity.match.", hint="Add it to the type, and build.", fields={"type": name}
        )
    # Whoever chooses the labelled pairs could otherwise find out whether two masked values agree.
    if not session.policy.mask_of(table).properties.isdisjoint(graph.match.compare):
        raise session.policy.refusal(f"evaluate the matching of {table}, which compares a masked property")

    labels, warnings = _read_dataset(session, graph, against) if against else _read_decisions(session, graph, name)
    matches, non_matches = labels.count(engine, f"(SELECT record, 0 AS object FROM {graph.records})")
    if not matches + non_matches:
        raise _no_labels_error(name, against)
    rows = []
    for threshold in sorted({*THRESHOLDS, graph.link_above}):
        with engine.scratch():
            at_threshold = replace(graph, match=graph.match.model_copy(update={"link_above": threshold}))
            found, wrong = labels.count(engine, at_threshold.objects_around(labels.records_sql))
        rows.append(_quality(threshold, found, wrong, matches - found))
    best = max(rows, key=lambda row: (row.f1 or 0, -abs(row.threshold - graph.link_above)))
    best_threshold = best.threshold if best.f1 else None
    return MatchEvaluation(
        name, against, model.version, graph.link_above, matches, non_matches, tuple(rows), best_threshold, warnings
    )


def _quality(threshold: float, found: int, wrong: int, missed: int) -> ThresholdQuality:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    precision, recall = share(found, found + wrong), share(found, found + missed)
    f1 = None if recall is None else share(2 * found, 2 * found + wrong + missed)
    return ThresholdQuality(threshold, precision, recall, f1, found, wrong, missed)


def _no_labels_error(type_name: str, against: str | None) -> ForgeError:
    if against:
        message = f"{against} labels no pair of the records of {type_name}."
        hint = f"A record is named MAPPING:KEY, as identity.{type_name} lists them."
    else:
        message = f"Nobody has confirmed or rejected a pair of {type_name} yet."
        hint = "Decide some pairs of forge.reviews, or name a labelled dataset with --against."
    return ForgeError(message, hint=hint, code=ErrorCode.NOT_FOUND, fields={"type": type_name})


def _read_decisions(session: Session, graph: MatchGraph, type_name: str) -> tuple[_Labels, tuple[str, ...]]:
    pairs = decided_pairs_sql(active_decisions(session.ledger.decisions(records_table(type_name))))
    table = graph.engine.materialize(f"SELECT left_record, right_record, kind = 'confirm' AS is_match FROM ({pairs})")
    return _LabelledPairs(table), ("People mostly decide the hardest pairs, so all pairs together will fare better.",)


def _read_dataset(session: Session, graph: MatchGraph, dataset: str) -> tuple[_Labels, tuple[str, ...]]:
    """Return the labels of a dataset in any of its three forms, and a warning if it names unknown records."""
    engine = graph.engine
    rows = f"({session.table_sql(_find_dataset(session, dataset))})"
    columns = engine.columns(f"FROM {rows}")
    labels: _Labels
    if all(find_name(name, columns) for name in ("left_record", "right_record")):
        labels = _LabelledPairs(_pairs_table(engine, dataset, rows, has_answers=bool(find_name("is_match", columns))))
    elif all(find_name(name, columns) for name in ("record", "cluster")):
        labels = _LabelledRecords(_clusters_table(engine, dataset, rows))
    else:
        raise InvalidError(
            f"{dataset} holds no labels: its columns are {format_list(columns, 8)}.",
            hint="It needs record and cluster, or left_record, right_record and perhaps is_match.",
            fields={"dataset": dataset},
        )
    unknown = engine.count(f"{labels.records_sql} EXCEPT SELECT record FROM {graph.records}")
    warnings = (f"Left out {pluralize(unknown, 'name')} in {dataset} that no record has.",) if unknown else ()
    if isinstance(labels, _LabelledPairs) and not find_name("is_match", columns):
        labels = _LabelledRecords(_complete_clusters(graph, labels))
    return labels, warnings


def _find_dataset(session: Session, name: str) -> str:
    readable = [table for table in session.tables.queries if session.policy.can_read(table)]
    if found := find_name(name, readable):
        return found
    hint = suggest(name, readable) or "Run forge build."
    raise InvalidError(f'There is no built dataset "{name}".', hint=hint, code=ErrorCode.UNKNOWN_NAME)


def _pairs_table(engine: Engine, dataset: str, rows: str, has_answers: bool) -> str:
    names = "trim(left_record::TEXT), trim(right_record::TEXT)"
    answer = "TRY_CAST(trim(is_match::TEXT) AS BOOLEAN)" if has_answers else "true"
    table = engine.materialize(
        f"FROM (SELECT DISTINCT least({names}) AS left_record, greatest({names}) AS right_record, {answer} AS is_match "
        f"FROM {rows}) WHERE left_record < right_record"
    )
    pairs = f"SELECT 1 FROM {table} GROUP BY left_record, right_record HAVING count(*) > 1 OR count(is_match) = 0"
    if unclear := engine.count(pairs):
        message = f"{dataset} gives no clear answer for {pluralize(unclear, 'pair')}."
        raise InvalidError(message, hint="is_match must be either true or false for each.", fields={"dataset": dataset})
    return table


def _clusters_table(engine: Engine, dataset: str, rows: str) -> str:
    table = engine.materialize(
        f"SELECT DISTINCT trim(record::TEXT) AS record, cluster::TEXT AS cluster FROM {rows} "
        f"WHERE record IS NOT NULL AND cluster::TEXT <> ''"
    )
    if unclear := engine.count(f"SELECT 1 FROM {table} GROUP BY record HAVING count(*) > 1"):
        message = f"{dataset} puts {pluralize(unclear, 'record')} into more than one cluster."
        raise InvalidError(message, hint="Give each record one.", fields={"dataset": dataset})
    return table


def _complete_clusters(graph: MatchGraph, all_matches: _LabelledPairs) -> str:
    """Return a table of every record with its true cluster, given a list of all matches."""
    edges = (
        f"FROM ({graph.edges}) WHERE false UNION ALL BY NAME "
        f"SELECT left_record, right_record, 'crosswalk' AS method FROM {all_matches.table}"
    )
    objects = replace(graph, edges=edges).objects_around(f"SELECT record FROM {graph.records}")
    return graph.engine.materialize(f"SELECT record, object AS cluster FROM {objects}")
