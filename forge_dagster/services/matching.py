"""`forge match explain`: shows what speaks for and against two records being one object."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.outcomes import why_apart
from forge_dagster.ontology.matching.reports import evidence_sql
from forge_dagster.ontology.matching.rivals import RIVALS, ranked_edges_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.ontology.matching.stored_model import load_match_model
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.published import PublishedType
from forge_dagster.pipeline.masking import MASK, mask_if
from forge_dagster.services.access.policy import hides_free_text
from forge_dagster.services.results import MatchExplanation
from forge_dagster.services.session import open_session
from forge_dagster.store.records import Decision, active_decisions


class RecordIdentity(NamedTuple):
    """The primary key that a record gives, and the key of the object that it has become part of."""

    key: str
    object: str


def look_up_pair(published: PublishedType, records: list[str]) -> list[RecordIdentity]:
    """Return the identity of two records. Raise unless they are different records of a type that can merge them."""
    if not published.model.merges:
        hint = "Add identity: {} to the type, or its keys, crosswalk or match, and build."
        raise InvalidError(f"{published.model.name} has no identity.", hint=hint, fields={"type": published.model.name})
    identities = [_look_up_record(published, record) for record in records]
    if records[0] == records[1]:
        raise InvalidError("That is one record twice.", hint="Name two.")
    return identities


def _look_up_record(published: PublishedType, record: str) -> RecordIdentity:
    engine, model, claims = published.engine, published.model, published.claims_sql
    key = model.key_properties[0].value_column
    if rows := engine.rows(f"SELECT {key}::TEXT, object::TEXT FROM ({claims}) WHERE record = {literal(record)}"):
        return RecordIdentity(*rows[0])
    hint = ""
    most_similar = f"arg_max(record, jaro_winkler_similarity(record, {literal(record)}))"
    if example := engine.value(f"SELECT {most_similar} FROM ({claims})"):
        hint = f'A record is named MAPPING:KEY, as in "{example}". identity.{model.name} lists them.'
    message = f'{model.name} has no record "{record}".'
    raise ForgeError(message, hint=hint, code=ErrorCode.NOT_FOUND, fields={"type": model.name})


def stored_graph(published: PublishedType, decisions: Sequence[Decision]) -> MatchGraph | None:
    """Return the graph that a type was built from, under those of some decisions that are about its records."""
    name = published.model.name
    own_decisions = [decision for decision in decisions if decision.dataset == records_table(name)]
    return MatchGraph.stored(published.engine, name, published.pinned_state, own_decisions)


def explain_match(workspace: Workspace, type_: str, left: str, right: str, role: str | None) -> MatchExplanation:
    """Explain any pair of records, whether or not a build has compared them."""
    records = sorted([left, right])
    with open_session(workspace, role) as session:
        published = session.tables.object_type(type_)
        model = published.model
        session.policy.require_record_names(model.table)
        mask = session.policy.mask_of(model.table)

        first, second = look_up_pair(published, records)
        shared = [f"primary key {first.key}"] if first.key == second.key else []
        shared += _shared_identifiers(published, records, mask)
        decisions = [
            {
                "id": decision.id,
                "kind": decision.kind,
                "decided_by": decision.decided_by,
                "reason": mask_if(decision.reason, hides_free_text(mask)),
            }
            for decision in active_decisions(session.ledger.decisions(records_table(model.name)))
            if decision.about["records"] == records
        ]
        explanation = MatchExplanation(model.name, records, [first.object, second.object], shared, decisions)
        explanation = _mask_score(_with_score(published, explanation), mask)
        return replace(explanation, kept_apart=_why_kept_apart(published, explanation))


def _why_kept_apart(published: PublishedType, pair: MatchExplanation) -> str | None:
    """Return why a pair that the last build scored at `link_above` or more has not merged."""
    if pair.probability is None or pair.link_above is None or pair.probability < pair.link_above:
        return None
    if pair.objects[0] == pair.objects[1] or pair.distinct or pair.blocked is False:
        return None
    graph = stored_graph(published, _applied_decisions(published))
    return why_apart(graph, *pair.records) if graph else None


def _shared_identifiers(published: PublishedType, records: list[str], mask: TypeMask) -> list[str]:
    """Return the reasons to merge a pair that need no score, such as "key email ada@example.org" or "crosswalk"."""
    edges = published.scan_pinned(published.model.side_table("edges"))
    value = f"if(property IN {literal(sorted(mask.properties))}::TEXT[], {literal(MASK)}, value)"
    rows = published.engine.rows(
        f"SELECT concat_ws(' ', method, property, {value}) FROM ({edges}) "
        f"WHERE [left_record, right_record] = {literal(records)} AND method <> 'score' ORDER BY 1"
    )
    return [reason for (reason,) in rows]


def _with_score(published: PublishedType, explanation: MatchExplanation) -> MatchExplanation:
    """Score the pair with the match model that the type was built with, if it has one."""
    engine, side_table = published.engine, published.model.side_table
    model_state = published.pinned_state(side_table("model"))
    if model_state is None:
        return explanation
    match = Match.model_validate(model_state.notes["match"])
    model = load_match_model(engine, model_state)
    features = f"FROM ({published.scan_pinned(side_table('features'))}) WHERE record IN {literal(explanation.records)}"
    matcher = Matcher(engine, explanation.type, match, features, model.weights.edition)

    # The matcher numbers its records from 0, and it has only these two.
    pair = engine.materialize("SELECT 0 AS join_key_l, 1 AS join_key_r")
    edge = matcher.edges_sql(matcher.scorer(model).score(pair, model.weights))
    if model.weights.rivals:
        edge = _ranked_among_stored_sql(published, edge, explanation.records, model.weights, match)
    [(weight, probability, evidence, common_mapping)] = engine.rows(
        f"SELECT weight, {probability_sql('weight')}, {evidence_sql(matcher.fields, 'e', 'a', 'b')}, "
        f"if(a.mapping = b.mapping, a.mapping, NULL) FROM ({edge}) e "
        f"JOIN {matcher.rows} a ON a.record = left_record JOIN {matcher.rows} b ON b.record = right_record"
    )
    return replace(
        explanation,
        model=model_state.version,
        prior=model.weights.prior,
        weight=weight,
        probability=probability,
        link_above=match.link_above,
        never_below=match.never_below,
        blocked=engine.exists(f"FROM {matcher.blocked_pairs(model, None)}"),
        distinct=common_mapping in match.distinct_within,
        evidence=evidence,
    )


def _ranked_among_stored_sql(
    published: PublishedType, edge: str, records: list[str], weights: Weights, match: Match
) -> str:
    """Return the query for one scored edge, ranked among those of the last build, whether or not that has it too."""
    edges, features = (published.scan_pinned(published.model.side_table(name)) for name in ("edges", "features"))
    is_pair = f"[left_record, right_record] = {literal(records)}"
    all_edges = f"FROM ({edges}) WHERE NOT {is_pair} UNION ALL FROM ({edge})"
    decisions = _applied_decisions(published)
    ranked = ranked_edges_sql(
        published.engine, all_edges, f"FROM ({features})", weights, match.distinct_within, decisions
    )
    return f"FROM ({ranked}) WHERE {is_pair}"


def _applied_decisions(published: PublishedType) -> list[Decision]:
    return published.ledger.decisions(records_table(published.model.name), published.records.notes[LAST_DECISION_NOTE])


def _mask_score(explanation: MatchExplanation, mask: TypeMask) -> MatchExplanation:
    """Mask the evidence of masked properties, and the totals from which it could be worked out.

    The caller chooses the pair, so the total weight or a shared block would tell whether any two masked values agree.
    """
    if explanation.evidence is None or not mask.properties:
        return explanation
    masked_fields: dict[str, Any] = {"left_value": MASK, "right_value": MASK, "level": None, "weight": None}
    evidence = [row | masked_fields if row["property"] in mask.properties else row for row in explanation.evidence]
    # Blocks may use properties that are not compared, so they are hidden if any property is.
    explanation = replace(explanation, evidence=evidence, blocked=None)
    if any(row["property"] in mask.properties for row in evidence):
        evidence = [row for row in evidence if row["property"] != RIVALS]
        explanation = replace(explanation, evidence=evidence, weight=None, probability=None)
    return explanation
