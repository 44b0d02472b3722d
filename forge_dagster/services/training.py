"""`forge match train`: trains a type's match model, and writes its weights to a file of the project."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.matching.features import compared_fields, features_sql
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.rivals import RIVALS
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.services.results import TrainingReport
from forge_dagster.services.session import open_session
from forge_dagster.sql.engine import Engine

_HEADER = """\
# Written by forge match train. A pair starts with the prior, and each property adds the bits of its level.
# 0 bits is a probability of 0.5, and 3.2 bits is 0.9.
"""
_BLOCK_KEYS = ("blocks", "largest_block")


def train_match(workspace: Workspace, type_: str, progress: Callable[[str], None], role: str | None) -> TrainingReport:
    """Train on the built datasets that the type's mappings read, with people's decisions as labels.

    The type itself need not have been built, since its present weights may be the reason why it fails.
    """
    with open_session(workspace, role) as session:
        # Training changes the project's code, and no role has a right to that.
        session.policy.require_unrestricted("train match models")
    store = workspace.store
    compiled = workspace.with_working_tree.compile(retraining=type_)
    step, match = _find_matched_type(compiled, type_)
    name = step.model.name
    states = store.ledger.head().states
    if unbuilt := [table for table in step.inputs if table not in states]:
        message = f"{format_list(unbuilt)} has not been built."
        raise ForgeError(message, hint="Run forge build.", code=ErrorCode.NOT_BUILT)

    progress(f"training the match model of {name}")
    with Engine(store.warehouse, compiled.engine_options) as engine:
        engine.staging_prefix = engine.temporary_folder()
        mapped = replace(step, identity=None).stage_locally(BuildContext(engine, store, states))
        features = features_sql(engine, step.model, engine.scan(mapped.tables[step.name]), compared_fields(match))
        matcher = Matcher(engine, name, match, features)
        decisions = store.ledger.decisions(step.name)
        model = matcher.train(decisions)
        labels = engine.count(f"FROM {matcher.labelled_pairs(decisions)}")

    beside_the_type = PurePosixPath(step.location.file).with_name(f"{name.lower()}.weights.yaml")
    file = compiled.weight_files.get(name) or str(beside_the_type)
    _write_weights(workspace.root, file, model.weights)
    weights = model.weights
    levels = weights.levels | ({RIVALS: weights.rivals} if weights.rivals else {})
    return TrainingReport(file, weights.records, weights.prior, levels, model.shortfall, labels)


def _find_matched_type(compiled: CompiledProject, name: str) -> tuple[RecordStep, Match]:
    """Return the step that maps a type's records, and the type's `identity.match`."""
    matched_types = {
        step.model.name: (step, step.identity.spec.match)
        for step in compiled.steps.values()
        if isinstance(step, RecordStep) and step.identity and step.identity.spec.match
    }
    if (found := find_name(name, matched_types)) is None:
        raise InvalidError(
            f'There is no type "{name}" with identity.match.',
            hint=suggest(name, matched_types),
            code=ErrorCode.UNKNOWN_NAME,
            fields={"type": name},
        )
    return matched_types[found]


def _write_weights(root: Path, file: str, weights: Weights) -> None:
    """Replace the file of weights. Raise if it has other YAML documents too, which would be lost."""
    yaml = YAML()
    path = root / file
    if path.exists():
        kinds = [next(iter(document)) for document in yaml.load_all(path.read_bytes()) if document]
        if kinds != ["weights"]:
            raise ForgeError(f"{file} holds more than these weights.", hint="Move its other documents to another file.")

    fields = weights.stored_form()
    document = {key: value for key, value in fields.items() if key not in _BLOCK_KEYS}
    if weights.blocks:
        document |= {key: value for key, value in fields.items() if key in _BLOCK_KEYS}
        document["blocks"] = [_on_one_line(block) for block in fields["blocks"]]
    text = io.StringIO()
    yaml.dump(document, text)
    path.write_text(_HEADER + text.getvalue(), encoding="utf-8")


def _on_one_line(items: list[str]) -> CommentedSeq:
    sequence = CommentedSeq(items)
    sequence.fa.set_flow_style()
    return sequence
