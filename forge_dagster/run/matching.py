"""`forge match train` and `forge match explain`."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError, InvalidError, listed, suggest
from forge_dagster.identity.features import features_of, fields_of
from forge_dagster.identity.matcher import Matcher, evidence
from forge_dagster.identity.scoring import probability
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.published import Published
from forge_dagster.quoting import literal
from forge_dagster.run.moment import Moment
from forge_dagster.run.reading import reader
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.specs.identity import Match, Weights
from forge_dagster.steps.identity import thawed
from forge_dagster.steps.records import RecordStep
from forge_dagster.steps.work import Work
from forge_dagster.store.records import in_force
from forge_dagster.tables import find_name

_HEADER = """\
# Written by forge match train. A pair starts with the prior, and each property adds the bits of its level.
# 0 bits is a probability of 0.5, and 3.2 bits is 0.9.
"""


@dataclass(frozen=True)
class Training:
    """`file` is relative to the project. `shortfall` says why its weights are defaults, if they are."""

    file: str
    records: int
    prior: float
    levels: dict[str, dict[str, float]]
    shortfall: str


@dataclass(frozen=True)
class Explanation:
    """`shared` lists the fixed reasons to merge the pair. `blocked` says whether a build scores it at all."""

    type: str
    records: list[str]
    objects: list[str]
    shared: list[str]
    decisions: list[dict[str, Any]]
    model: str | None = None
    prior: float | None = None
    weight: float | None = None
    probability: float | None = None
    link_above: float | None = None
    never_below: float | None = None
    blocked: bool | None = None
    distinct: bool = False
    evidence: list[dict[str, Any]] | None = None


def train(workspace: Workspace, type_: str, progress: Callable[[str], None]) -> Training:
    """On the built datasets that its mappings read. The type itself need not build, as that may be why."""
    store = workspace.store
    plan, head = workspace.editing.compile(retraining=type_), store.ledger.head()
    steps = {
        step.model.name: step
        for step in plan.steps.values()
        if isinstance(step, RecordStep) and step.identity and step.identity.spec.match
    }
    if (name := find_name(type_, steps)) is None:
        raise InvalidError(f'There is no type "{type_}" with identity.match.', hint=suggest(type_, steps))
    step = steps[name]
    match = step.identity.spec.match if step.identity else None
    assert match is not None
    if unbuilt := [table for table in step.inputs if table not in head.states]:
        raise ForgeError(f"{listed(unbuilt)} has not been built.", hint="Run forge build.")
    progress(f"training the match model of {name}")
    with Engine(store.warehouse, plan.engine_options) as engine:
        engine.staging = engine.temporary_folder()
        records = replace(step, identity=None).stage(Work(engine, store, head.states)).tables[step.name]
        model = Matcher(engine, name, match, features_of(step.model, engine.scan(records), fields_of(match))).train()
    file = plan.weight_files.get(name) or str(PurePosixPath(step.place.file).with_name(f"{name.lower()}.weights.yaml"))
    _write(workspace, file, model.weights)
    return Training(file, model.weights.records, model.weights.prior, model.weights.levels, model.shortfall)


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


def identified(tables: Tables, type_: str) -> Published:
    published = tables.object_type(type_, None)
    if not published.model.merges:
        hint = "Add identity: {} to the type, or its keys, crosswalk or match, and build."
        raise InvalidError(f"{published.model.name} has no identity.", hint=hint)
    return published


def keys_of(published: Published, records: list[str]) -> list[tuple[str, str]]:
    """Each record's own key and its object."""
    found = []
    for record in records:
        key = published.model.key_slots[0].value
        rows = published.engine.rows(
            f"SELECT {key}::TEXT, object::TEXT FROM ({published.claims}) WHERE record = {literal(record)}"
        )
        if not rows:
            near = f"arg_max(record, jaro_winkler_similarity(record, {literal(record)}))"
            example = published.engine.value(f"SELECT {near} FROM ({published.claims})")
            hint = f'A record is named MAPPING:KEY, as in "{example}". identity.{published.model.name} lists them.'
            raise ForgeError(f'{published.model.name} has no record "{record}".', hint=hint if example else "")
        found.append(rows[0])
    if records[0] == records[1]:
        raise InvalidError("That is one record twice.", hint="Name two.")
    return found


def explain(workspace: Workspace, type_: str, left: str, right: str) -> Explanation:
    ledger, records = workspace.store.ledger, sorted([left, right])
    with reader(workspace) as engine:
        published = identified(Tables(engine, ledger, Moment.of(ledger, None, None)), type_)
        model = published.model
        (key, one), (other_key, other) = keys_of(published, records)
        pair = f"[left_record, right_record] = {literal(records)} AND method <> 'score'"
        reasons = "SELECT concat_ws(' ', method, property, value)"
        fixed = engine.rows(f"{reasons} FROM ({published.part(model.side_table('edges'))}) WHERE {pair} ORDER BY 1")
        decisions = [
            {"id": each.id, "kind": each.kind, "decided_by": each.decided_by, "reason": each.reason}
            for each in in_force(ledger.decisions(records_table(model.name)))
            if each.about["records"] == records
        ]
        shared = [f"primary key {key}"] * (key == other_key) + [reason for (reason,) in fixed]
        return _scored(published, Explanation(model.name, records, [one, other], shared, decisions))


def _scored(published: Published, known: Explanation) -> Explanation:
    engine, side = published.engine, published.model.side_table
    if (frozen := published.state_of(side("model"))) is None:
        return known
    match, model = Match.model_validate(frozen.notes["match"]), thawed(frozen, engine.table(engine.scan(frozen)))
    features = f"FROM ({published.part(side('features'))}) WHERE record IN {literal(known.records)}"
    matcher = Matcher(engine, known.type, match, features)
    scored = matcher.scorer(model).score(engine.table("SELECT 0 AS join_key_l, 1 AS join_key_r"), model.weights)
    sides = f"JOIN {matcher.rows} a ON a.record = left_record JOIN {matcher.rows} b ON b.record = right_record"
    [(weight, chance, fields, mapping)] = engine.rows(
        f"SELECT weight, {probability('weight')}, {evidence(matcher.fields, 'e', 'a', 'b')}, "
        f"if(a.mapping = b.mapping, a.mapping, NULL) FROM ({matcher.as_edges(scored)}) e {sides}"
    )
    return replace(
        known,
        model=frozen.version,
        prior=model.weights.prior,
        weight=weight,
        probability=chance,
        link_above=match.link_above,
        never_below=match.never_below,
        blocked=engine.exists(f"FROM {matcher.blocked(model, None)}"),
        distinct=mapping in match.distinct_within,
        evidence=fields,
    )
