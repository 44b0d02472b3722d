"""`forge match train` and `forge match explain`."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.matching.features import compared_fields, features_sql
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.reports import evidence_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.ontology.matching.stored_model import load_match_model
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.query import open_read_engine
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import MatchExplanation, TrainingReport
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import active_decisions

_HEADER = """\
# Written by forge match train. A pair starts with the prior, and each property adds the bits of its level.
# 0 bits is a probability of 0.5, and 3.2 bits is 0.9.
"""


def train(workspace: Workspace, type_: str, progress: Callable[[str], None]) -> TrainingReport:
    """On the built datasets that its mappings read. The type itself need not build, as that may be why."""
    store = workspace.store
    compiled, head = workspace.with_working_tree.compile(retraining=type_), store.ledger.head()
    steps = {
        step.model.name: step
        for step in compiled.steps.values()
        if isinstance(step, RecordStep) and step.identity and step.identity.spec.match
    }
    if (name := find_name(type_, steps)) is None:
        raise InvalidError(f'There is no type "{type_}" with identity.match.', hint=suggest(type_, steps))
    step = steps[name]
    match = step.identity.spec.match if step.identity else None
    assert match is not None
    if unbuilt := [table for table in step.inputs if table not in head.states]:
        raise ForgeError(f"{format_list(unbuilt)} has not been built.", hint="Run forge build.")
    progress(f"training the match model of {name}")
    with Engine(store.warehouse, compiled.engine_options) as engine:
        engine.staging_prefix = engine.temporary_folder()
        records = replace(step, identity=None).stage_locally(BuildContext(engine, store, head.states)).tables[step.name]
        model = Matcher(
            engine, name, match, features_sql(step.model, engine.scan(records), compared_fields(match))
        ).train()
    file = compiled.weight_files.get(name) or str(
        PurePosixPath(step.location.file).with_name(f"{name.lower()}.weights.yaml")
    )
    _write(workspace, file, model.weights)
    return TrainingReport(file, model.weights.records, model.weights.prior, model.weights.levels, model.shortfall)


def _write(workspace: Workspace, file: str, weights: Weights) -> None:
    yaml, text, path = YAML(), io.StringIO(), workspace.root / file
    if path.exists() and [next(iter(each)) for each in yaml.load_all(path.read_bytes()) if each] != ["weights"]:
        raise ForgeError(f"{file} holds more than these weights.", hint="Move its other documents to another file.")
    document = weights.model_dump(mode="json", exclude=set() if weights.blocks else {"blocks", "largest_block"})
    document = {key: document[key] for key in sorted(document, key=lambda key: "block" in key)}
    for number, block in enumerate(document.get("blocks", ())):
        document["blocks"][number] = CommentedSeq(block)
        document["blocks"][number].fa.set_flow_style()
    yaml.dump(document, text)
    path.write_text(_HEADER + text.getvalue(), encoding="utf-8")


def type_with_identity(tables: ReadableTables, type_: str) -> PublishedType:
    published = tables.object_type(type_, None)
    if not published.model.merges:
        hint = "Add identity: {} to the type, or its keys, crosswalk or match, and build."
        raise InvalidError(f"{published.model.name} has no identity.", hint=hint)
    return published


def keys_and_objects(published: PublishedType, records: list[str]) -> list[tuple[str, str]]:
    """Each record's own key and its object."""
    found = []
    for record in records:
        key = published.model.key_properties[0].value_column
        rows = published.engine.rows(
            f"SELECT {key}::TEXT, object::TEXT FROM ({published.claims_sql}) WHERE record = {literal(record)}"
        )
        if not rows:
            near = f"arg_max(record, jaro_winkler_similarity(record, {literal(record)}))"
            example = published.engine.value(f"SELECT {near} FROM ({published.claims_sql})")
            hint = f'A record is named MAPPING:KEY, as in "{example}". identity.{published.model.name} lists them.'
            raise ForgeError(f'{published.model.name} has no record "{record}".', hint=hint if example else "")
        found.append(rows[0])
    if records[0] == records[1]:
        raise InvalidError("That is one record twice.", hint="Name two.")
    return found


def explain(workspace: Workspace, type_: str, left: str, right: str) -> MatchExplanation:
    ledger, records = workspace.store.ledger, sorted([left, right])
    with open_read_engine(workspace) as engine:
        published = type_with_identity(ReadableTables(engine, ledger, PointInTime.of(ledger, None, None)), type_)
        model = published.model
        (key, one), (other_key, other) = keys_and_objects(published, records)
        pair = f"[left_record, right_record] = {literal(records)} AND method <> 'score'"
        reasons = "SELECT concat_ws(' ', method, property, value)"
        fixed = engine.rows(
            f"{reasons} FROM ({published.scan_pinned(model.side_table('edges'))}) WHERE {pair} ORDER BY 1"
        )
        decisions = [
            {"id": each.id, "kind": each.kind, "decided_by": each.decided_by, "reason": each.reason}
            for each in active_decisions(ledger.decisions(records_table(model.name)))
            if each.about["records"] == records
        ]
        shared = [f"primary key {key}"] * (key == other_key) + [reason for (reason,) in fixed]
        return _scored(published, MatchExplanation(model.name, records, [one, other], shared, decisions))


def _scored(published: PublishedType, known: MatchExplanation) -> MatchExplanation:
    engine, side = published.engine, published.model.side_table
    if (frozen := published.pinned_state(side("model"))) is None:
        return known
    match, model = (
        Match.model_validate(frozen.notes["match"]),
        load_match_model(engine, frozen),
    )
    features = f"FROM ({published.scan_pinned(side('features'))}) WHERE record IN {literal(known.records)}"
    matcher = Matcher(engine, known.type, match, features)
    scored = matcher.scorer(model).score(engine.materialize("SELECT 0 AS join_key_l, 1 AS join_key_r"), model.weights)
    sides = f"JOIN {matcher.rows} a ON a.record = left_record JOIN {matcher.rows} b ON b.record = right_record"
    [(weight, chance, fields, mapping)] = engine.rows(
        f"SELECT weight, {probability_sql('weight')}, {evidence_sql(matcher.fields, 'e', 'a', 'b')}, "
        f"if(a.mapping = b.mapping, a.mapping, NULL) FROM ({matcher.edges_sql(scored)}) e {sides}"
    )
    return replace(
        known,
        model=frozen.version,
        prior=model.weights.prior,
        weight=weight,
        probability=chance,
        link_above=match.link_above,
        never_below=match.never_below,
        blocked=engine.exists(f"FROM {matcher.blocked_pairs(model, None)}"),
        distinct=mapping in match.distinct_within,
        evidence=fields,
    )
