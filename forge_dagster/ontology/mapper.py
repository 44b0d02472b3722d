"""A mapping, checked against its type, with the place of each of its parts."""

from collections.abc import Mapping as Dict
from dataclasses import astuple, dataclass

from forge_dagster.digest import digest
from forge_dagster.errors import Place
from forge_dagster.ontology.model import Given, Origin
from forge_dagster.ontology.units import Scaling
from forge_dagster.specs.ontology import Feed, Mapping
from forge_dagster.sql.expression import Expression


@dataclass(frozen=True)
class Supply:
    """A feed with its parsed SQL and its change of unit."""

    feed: Feed
    place: Place
    expression: Expression | None = None
    scaling: Scaling | None = None

    @property
    def code(self) -> list[object]:
        written = self.feed.model_dump(exclude={"sql", "unit", "values"}, exclude_defaults=True)
        values = sorted((self.feed.values or {}).items())
        return [
            written,
            values,
            self.expression and self.expression.fingerprint,
            self.scaling and astuple(self.scaling),
        ]

    @property
    def given(self) -> Given:
        sql = self.expression.sql if self.expression else None
        return Given(feed=self.feed.model_copy(update={"sql": sql}), scaling=self.scaling)


@dataclass(frozen=True)
class Mapper:
    """`supplies` are by property as the mapping names them, and `about` holds those of its times and quality.

    `gives` has, for each property of the present version, the supplies that it is made from. Only a `pinned`
    mapping has other names for them, and a digest of the `migrations` that its rows go through.
    """

    spec: Mapping
    reads: str
    supplies: Dict[str, Supply]
    about: Dict[str, Supply]
    gives: Dict[str, tuple[Supply, ...]]
    pinned: int | None = None
    migrations: str = ""

    @property
    def name(self) -> str:
        return self.spec.mapping

    @property
    def version(self) -> str:
        """The same for every way of writing the same mapping."""
        feeds = ([(name, each[name].code) for name in sorted(each)] for each in (self.supplies, self.about))
        return digest(self.reads, self.spec.key, *feeds, self.migrations)[:12]

    @property
    def origin(self) -> Origin:
        return Origin(
            name=self.name,
            version=self.version,
            dataset=self.reads,
            key=self.spec.key,
            supplies={name: each.given for name, each in self.supplies.items()},
            about={name: each.given for name, each in self.about.items()},
            pinned=self.pinned,
        )
