"""What the converters of all kinds of node share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from forge_dagster.dbt_import.draft import Dataset, Part
from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.dbt_import.names import Names, wanted_name
from forge_dagster.dbt_import.queries import QueryConverter


@dataclass(frozen=True)
class Conversion:
    """One pass over a dbt project."""

    manifest: Manifest
    names: Names
    queries: QueryConverter
    #: What FORGE's check has said about parts of the earlier passes.
    rejected: Mapping[Part, str]
    #: By their names.
    datasets: dict[str, Dataset] = field(default_factory=dict)
    #: By the id of their node: what may not behave as it did in dbt.
    notes: dict[str, list[str]] = field(default_factory=dict)

    def new_dataset(self, node: Node) -> Dataset:
        name = self.names.of(node)
        if name != wanted_name(node) and node.resource_type != "test":
            self.note(node, [f'It is renamed to {name}, since FORGE reserves or cannot use "{wanted_name(node)}".'])
        dataset = self.datasets[name] = Dataset(node, name, self.names.folder_of(node))
        dataset.document(node)
        return dataset

    def note(self, node: Node, notes: Iterable[str]) -> None:
        self.notes.setdefault(node.unique_id, []).extend(notes)
