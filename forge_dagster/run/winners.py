"""From the values of some objects to the rows of the datasets that gave them, or the edits that did."""

from collections.abc import Iterator
from typing import Any

from forge_dagster.engine.session import Engine
from forge_dagster.lineage.edges import ROWS
from forge_dagster.lineage.flows import given_edges, supplies_of
from forge_dagster.lineage.leads import Hashed, Lead, row_hash
from forge_dagster.ontology.decided import edit_names
from forge_dagster.ontology.mapped import MappedRows
from forge_dagster.ontology.model import Model, Slot
from forge_dagster.ontology.published import Published
from forge_dagster.ontology.resolution import OBJECT, holding, winner
from forge_dagster.quoting import ident, literal, same
from forge_dagster.run.provenance import Made
from forge_dagster.tables import INTERNAL, Shape, find_name

_HASH = f"{INTERNAL}hash"


class Winners:
    """`claims` names a table of the objects' claims. `edits` and `notes` fill as leads are followed."""

    def __init__(self, engine: Engine, made: Made, claims: str, instant: str) -> None:
        self._engine, self._made, self._published = engine, made, Published(engine, made.ledger, made.state)
        self._model, self._rows = self._published.model, holding(f"FROM {claims}", instant)
        self._resolved = engine.table(self._published.resolution.resolved(self._rows))
        self.edits: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def leads(self, names: frozenset[str]) -> Iterator[tuple[Made, Lead]]:
        """Where there is no value, the rows that could have given one are its origin."""
        for slot in self._stored(names or frozenset(self._model.keys)):
            self._note_edits(slot)
            equal = "true" if slot.name in self._model.keys else f"c.{slot.value} = o.{ident(slot.name)}"
            feeds = "true" if slot.name in self._model.keys else f"c.mapping IN {literal(slot.fed_by)}::TEXT[]"
            won = f"if(o.{winner(slot.name)} IS NULL, {feeds}, c.record = o.{winner(slot.name)} AND {equal})"
            rows = self._engine.table(
                f"SELECT c.* FROM ({self._rows}) c JOIN {self._resolved} o ON c.object = o.{OBJECT} WHERE {won}"
            )
            for (mapping,) in self._engine.rows(f"SELECT DISTINCT mapping FROM {rows} ORDER BY 1"):
                yield from self._mapped(slot, mapping, f"FROM {rows} WHERE mapping = {literal(mapping)}")

    def _stored(self, names: frozenset[str]) -> list[Slot]:
        wanted = set(names)
        while more := {used for name in wanted for used in self._model.slot(name).uses} - wanted:
            wanted |= more
        return [slot for slot in self._model.stored if slot.name in wanted]

    def _note_edits(self, slot: Slot) -> None:
        if edits := [edit for edit in self._published.decided.standing if edit.property == slot.name]:
            records = {record for (record,) in self._engine.rows(f"SELECT {winner(slot.name)} FROM {self._resolved}")}
            self.edits += [
                {
                    "type": self._model.name,
                    "object": edit.object,
                    "property": slot.name,
                    "action": edit.decision.about["action"],
                    "decision": edit.decision.id,
                    "decided_by": edit.decision.decided_by,
                    "decided_at": edit.decision.decided_at.isoformat(),
                    "reason": edit.decision.reason,
                }
                for edit in edits
                if edit_names(edit.decision)[1] in records
            ]

    def _mapped(self, slot: Slot, mapping: str, claims: str) -> Iterator[tuple[Made, Lead]]:
        """A value that stands in for a refused row came from an earlier state of the dataset."""
        engine, made, tried = self._engine, self._made, set()
        while made is not None:
            model = made.recipe
            if (
                not isinstance(model, Model)
                or mapping not in model.mappings
                or model.columns.get(slot.name) != slot.type
            ):
                break
            origin = model.mappings[mapping]
            if (dataset := made.inputs[origin.dataset]).state.version not in tried:
                tried.add(dataset.state.version)
                columns = dataset.state.columns
                own = f"FROM ({engine.scan(dataset.state)}) WHERE {origin.record} IN (SELECT record FROM ({claims}))"
                along = {_HASH: row_hash(map(ident, columns), columns.values())}
                rows = engine.table(
                    f"FROM ({MappedRows(engine, model, origin, columns).judged(own, along=along)}) WHERE faults IS NULL"
                )
                # References and keys follow identity, so they may differ from what the row gave.
                compared = [] if slot.target or slot.name in model.keys else [f"v_{slot.name}"]
                match = same(["record", "valid_from", *compared], "r", "c")
                hashes = engine.table(f"SELECT {_HASH} FROM {rows} r SEMI JOIN ({claims}) c ON {match}")
                supplies = supplies_of(model, origin, slot.name)
                edges = (e for given in supplies for e in given_edges(engine, given, origin.dataset, Shape(columns)))
                names = [edge.source.name for edge in edges if edge.source.name != ROWS] if supplies else origin.key
                used = frozenset(find_name(name, columns) or name for name in names)
                yield dataset, Lead(origin.dataset, used, Hashed(hashes, list(columns.values())).among(columns))
                claims = f"FROM {engine.table(f'FROM ({claims}) c ANTI JOIN {rows} r ON {match}')}"
                if not engine.exists(claims):
                    return
            made = Made.at(made.ledger, made.table, made.entry.id - 1)  # type: ignore[assignment]
        self.notes.append(
            f"A {slot.name} stands in for a refused row, and is from before {self._model.name} last changed its form."
        )
