"""Matching on request: finds the objects that a record would be matched with, without storing it.

The given values become one more record, the *probe*. It goes through the blocks and the frozen model of the last
build, and so gets the scores that a build would give it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.creations import created_records_sql, creations_in_force, records_from_texts_sql
from forge_dagster.ontology.live import LiveType
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.matching.edges import shared_key_edges
from forge_dagster.ontology.matching.features import compared_fields, features_sql
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.reports import evidence_sql
from forge_dagster.ontology.matching.rivals import ranked_edges_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Identity, Match
from forge_dagster.ontology.matching.stored_model import load_match_model
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.parameters import convert_value
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.ontology.versions.record_migration import RecordMigrator, TextRow
from forge_dagster.services.objects.visible import VisibleObjects

#: The probe's record and mapping. It sorts before every other, and so is the left record of each edge.
_PROBE = ""
_EVIDENCE_NAMES = {"left_value": "given", "right_value": "found"}


@dataclass
class Candidate:
    """An object that the given values may be about."""

    key: str
    probability: float = 0
    #: Whether that is enough for a build to merge the two.
    is_match: bool = False
    #: The properties that identify it by themselves, and are equal.
    shared: list[str] = field(default_factory=list)
    #: For its likeliest record: each compared `property`, the `given` and the `found` value, the `level` and `weight`.
    evidence: list[dict[str, Any]] = field(default_factory=list)


def find_matches(objects: VisibleObjects, given: Mapping[str, str | None], limit: int) -> list[Candidate]:
    """Return the likeliest of the objects that exist, the likeliest first."""
    objects.require_keys()
    model = objects.model
    step = objects.session.workspace.compiled().steps.get(records_table(model.name))
    if not (model.merges and isinstance(step, RecordStep) and step.identity):
        raise InvalidError(f"{model.name} has no identity, so nothing can be matched with it.")
    values = _validated_values(objects, given)
    search = _Search(objects, values)
    search.add_scores()
    search.add_shared_identifiers(step.identity.spec)

    own_keys = objects.own_keys(search.candidates)
    existing = [replace(search.candidates[key], key=own_key) for key, own_key in own_keys.items()]
    return sorted(existing, key=lambda candidate: (-candidate.probability, candidate.key))[:limit]


def _validated_values(objects: VisibleObjects, given: Mapping[str, str | None]) -> TextRow:
    """Return the values that matching looks at, converted and in the type's newest version."""
    engine, model = objects.session.engine, objects.model
    texts = [(objects.find(name, "match by"), text or None) for name, text in given.items()]
    values: TextRow = {
        prop.name: convert_value(engine, prop, text, f"The property {prop.name}") for prop, text in texts
    }
    policy = objects.session.policy
    masked = policy.mask_of(model.table).properties
    if objects.version.number < model.number:
        migrator = RecordMigrator(engine, model, objects.version.number)
        # A role's version may lack a property only because a migration has given it another name.
        masked -= set(migrator.successors(values)) - mask_of_type(policy.masked_columns, model).properties
        [(values, _)] = migrator.migrate_values([values])
    useful = [name for name in dict.fromkeys([*model.keys, *model.identifying]) if name not in masked]
    if not any(values.get(name) is not None for name in useful):
        raise InvalidError("None of these values can be matched.", hint=f"Give one of {format_list(useful, 12)}.")
    return {name: values[name] for name in useful if values.get(name) is not None}


class _Search:
    """Collects the `candidates` of one probe, by their keys in the newest version."""

    def __init__(self, objects: VisibleObjects, values: TextRow) -> None:
        self._published = objects.published
        self._model = objects.model
        self._engine = objects.session.engine
        self._policy = objects.session.policy
        self._values = values
        self.candidates: dict[str, Candidate] = {}

    @property
    def _probe_sql(self) -> str:
        row = {"mapping": _PROBE, "record": _PROBE, **{f"v_{name}": value for name, value in self._values.items()}}
        return records_from_texts_sql(self._model, [row])

    def _candidate(self, key: str) -> Candidate:
        return self.candidates.setdefault(key, Candidate(key))

    def _with_objects_sql(self, edges: str) -> str:
        """Return the query for the probe's edges, each with the `object` of its other record as text."""
        own = self._engine.materialize(f"FROM ({edges}) WHERE left_record = {literal(_PROBE)}")
        records = f"FROM ({self._published.records_sql}) WHERE record IN (SELECT right_record FROM {own})"
        claims = self._published.key_resolver.claims_sql(records)
        objects = f"SELECT DISTINCT record, object::TEXT AS object FROM ({claims})"
        return f"SELECT e.*, object FROM {own} e JOIN ({objects}) ON record = right_record"

    def add_shared_identifiers(self, identity: Identity) -> None:
        model, key = self._model, self._model.key_properties[0]
        found = []
        if own_key := self._values.get(key.name):
            found.append((self._published.canonical_key(own_key), key.name))
        if identifiers := [model.get_property(name) for name in identity.keys if name in self._values]:
            probe = f"SELECT * REPLACE (NULL AS {key.value_column}) FROM ({self._probe_sql})"
            records = f"FROM ({self._published.records_sql}) UNION ALL BY NAME {probe}"
            edges = shared_key_edges(self._engine, records, key, identifiers, identity.max_shared).edges
            named = f"FROM ({edges}) t(left_record, right_record, method, weight, grades, bits, property, value)"
            found += self._engine.rows(
                f"SELECT DISTINCT object, property FROM ({self._with_objects_sql(named)}) ORDER BY 2"
            )
        for object_key, name in found:
            candidate = self._candidate(object_key)
            candidate.probability, candidate.is_match = 1, True
            candidate.shared.append(name)

    def add_scores(self) -> None:
        engine, published, side_table = self._engine, self._published, self._model.side_table
        state = published.pinned_state(side_table("model"))
        if state is None:
            return
        match, model = Match.model_validate(state.notes["match"]), load_match_model(engine, state)
        masked = self._policy.mask_of(self._model.table).properties
        self._refuse_crossed_comparisons(match, masked.difference(self._values))
        fields = compared_fields(match, model.weights.edition)
        unbuilt = features_sql(engine, self._model, self._unbuilt_records_sql, fields)
        features = f"FROM ({published.scan_pinned(side_table('features'))}) UNION ALL BY NAME FROM ({unbuilt})"
        matcher = Matcher(engine, self._model.name, match, features, model.weights.edition)
        pairs = matcher.pairs_to_score(model, engine.materialize(f"SELECT {literal(_PROBE)} AS record"))
        edges = matcher.score_edges(model, pairs)
        edges = ranked_edges_sql(engine, edges, f"FROM {matcher.rows}", model.weights, match.distinct_within, ())
        for key, probability, evidence in engine.rows(
            f"SELECT object, {probability_sql('e.weight')}, {evidence_sql(matcher.fields, 'e', 'a', 'b')} "
            f"FROM ({self._with_objects_sql(edges)}) e "
            f"JOIN {matcher.rows} a ON a.record = left_record JOIN {matcher.rows} b ON b.record = right_record "
            "QUALIFY row_number() OVER (PARTITION BY object ORDER BY e.weight DESC, right_record) = 1"
        ):
            candidate = self._candidate(key)
            candidate.probability, candidate.is_match = probability, probability >= match.link_above
            candidate.evidence = [
                {_EVIDENCE_NAMES.get(name, name): value for name, value in item.items()}
                for item in evidence
                if item["property"] not in masked
            ]

    @property
    def _unbuilt_records_sql(self) -> str:
        """The query for the probe, and for the records of the objects that actions have created since the build."""
        pending = self._published.pending if isinstance(self._published, LiveType) else []
        return f"{self._probe_sql} UNION ALL FROM ({created_records_sql(self._model, creations_in_force(pending))})"

    def _refuse_crossed_comparisons(self, match: Match, masked: frozenset[str]) -> None:
        """Raise if a given value would be compared with a masked one, as a first name is with the last name."""
        masked_kinds = {comparison.kind for name, comparison in match.compare.items() if name in masked}
        for name in self._values:
            if name in match.compare and match.compare[name].kind in masked_kinds:
                raise self._policy.refusal(f"match by {name} of {self._model.name}")
