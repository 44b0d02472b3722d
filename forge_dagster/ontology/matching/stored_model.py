"""Keeps a match model between builds, and tells when it no longer fits the data.

The model is a private table. Its rows are the frequencies, and the notes of its state hold the rest:

- `weights` and `shortfall`, as in `MatchModel`.
- `basis`: a digest of the settings that it was made from.
- `mappings`: those that had records when it was made.
- `match`: the settings of the last build, so that a pair can be explained without the project's code.
"""

from collections.abc import Collection
from dataclasses import replace

from forge_dagster.core.digest import digest
from forge_dagster.core.tables import TableState
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.matching.matcher import Matcher, MatchModel
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter, empty_state, stored_columns

#: A model is outgrown once there are this many times the records that it was made for, and more than the minimum.
OUTGROWN_FACTOR = 2
OUTGROWN_MIN_RECORDS = 100


def store_match_model(
    engine: Engine, table: str, previous: TableState | None, model: MatchModel, basis: str, mappings: list[str]
) -> TableState:
    """Write a model. The state's version is a digest of it, which forge.runs and forge.merges show as its name."""
    frequencies = f"FROM {model.frequencies}"
    state = empty_state(stored_columns(engine.describe(frequencies)), previous)
    state = TableWriter(engine, table).append(state, frequencies)
    checksum = engine.value(f"SELECT bit_xor(md5_number(concat_ws(' ', of, value, records))) {frequencies}")
    weights = model.weights.stored_form()
    notes = {"basis": basis, "weights": weights, "shortfall": model.shortfall, "mappings": mappings}
    return replace(state, version=digest(weights, checksum)[:12], notes=notes)


def load_match_model(engine: Engine, state: TableState) -> MatchModel:
    frequencies = engine.materialize(engine.scan(state))
    return MatchModel(stored_weights(state), frequencies, state.notes["shortfall"])


def stored_weights(state: TableState) -> Weights:
    return Weights.model_validate(state.notes["weights"])


def is_reusable(state: TableState, basis: str, has_records: bool) -> bool:
    """Return whether a stored model stays in use. One that was made without any records is replaced once some come."""
    if state.notes["basis"] != basis:
        return False
    return bool(state.notes["mappings"]) or not has_records


def model_warnings(
    type_name: str, mappings: Collection[str], matcher: Matcher, model: MatchModel, state: TableState
) -> list[str]:
    """Return warnings about whatever makes a model's scores less reliable. `mappings` are all those of the type."""
    retrain = f"forge match train {type_name}"
    warnings = []
    if model.shortfall:
        warnings.append(f"Matching uses default weights: {model.shortfall}. Once that changes, run {retrain}.")
    if matcher.record_count and matcher.empty_fields:
        warnings.append(f"No record has a value for {format_list(matcher.empty_fields)}, so it counts for nothing.")
    if empty_mappings := [name for name in mappings if name not in matcher.mappings]:
        warnings.append(f"There are no records from {format_list(empty_mappings)} to match.")
    if warning := uncompared_copies_warning(matcher, model):
        warnings.append(warning)
    if cause := _why_outgrown(matcher, model, state):
        warnings.append(f"The data has outgrown the match model: {cause}. Run {retrain}.")
    return warnings


def uncompared_copies_warning(matcher: Matcher, model: MatchModel) -> str | None:
    copies = matcher.count_uncompared_copies(model)
    if not copies:
        return None
    return (
        f"{copies:,} records are equal in every compared property. That is too many for a block, so they were not "
        "compared. If they are one object, give them one key. If their values are placeholders, map those to NULL."
    )


def _why_outgrown(matcher: Matcher, model: MatchModel, state: TableState) -> str | None:
    made_for = model.weights.records
    if matcher.record_count > max(OUTGROWN_FACTOR * made_for, OUTGROWN_MIN_RECORDS):
        return f"it was made for {made_for:,} records and there are {matcher.record_count:,}"
    new_mappings = [name for name in matcher.mappings if name not in state.notes["mappings"]]
    if new_mappings and not model.shortfall:
        return f"it has seen no record from {format_list(new_mappings)}"
    if surge := matcher.find_surged_value(model):
        return (
            f"{surge.records:,} records now share a {surge.property} that it takes for rare, and may be merged wrongly"
        )
    return None
