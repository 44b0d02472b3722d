"""The ways from one object to others: its links, and the references that point to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.model import PropertyDef, TypeVersion
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.ontology.versions.record_migration import downgrade_sql
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.objects.listing import ObjectQuery, list_objects
from forge_dagster.services.objects.visible import VisibleObjects, as_text_columns
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.session import Session

#: "to" follows a link from its first type to its second, and "from" the other way.
Direction = Literal["to", "from"]
_DIRECTIONS: tuple[Direction, ...] = ("to", "from")


@dataclass(frozen=True)
class LinkedObjects:
    """The objects at the other end of one link."""

    link: str
    direction: Direction
    #: Their type.
    type: str
    #: Each has the `key` of an object, and the link's own `properties` as text. A masked one is MASK.
    page: Page[dict[str, Any]]


@dataclass(frozen=True)
class Referrers:
    """The objects whose reference points to an object."""

    type: str
    property: str
    #: The filter that lists them all.
    where: dict[str, Any]
    page: Page[dict[str, Any]]


@dataclass(frozen=True)
class LinkWay:
    """How to follow a link. A version that is None is the newest that the caller may read."""

    link: str
    direction: Direction
    link_version: int | None
    #: The version of the type at the other end.
    other_version: int | None


def link_versions(session: Session, link: str) -> dict[int, TypeVersion]:
    """Return the versions in which a link can be read, by number. Only many-to-many links have any."""
    published = session.tables.published.get(Namespace.LINKS.table(link))
    return {each.number: each for each in published.model.versions if each.readable} if published else {}


def link_properties(session: Session, link: str, version: int | None = None) -> list[PropertyDef]:
    """Return the properties that a link has besides its two ends, by default in its newest version."""
    versions = link_versions(session, link)
    return [prop for prop in versions[version or max(versions)].slots if prop.name not in LINK_ENDS] if versions else []


def linked_objects(session: Session, link: str, direction: Direction, key: str, paging: Paging) -> LinkedObjects:
    """Return a page of the objects that one is linked to. `key` may be an old key."""
    table = Namespace.LINKS.table(link)
    if table not in session.tables.queries or not (types := session.tables.link_ends(table)):
        raise ForgeError(f'There is no link "{link}".', code=ErrorCode.NOT_FOUND, fields={"link": link})
    if not session.policy.can_read(table):
        raise session.policy.refusal(f"read {table}")
    own_type = types[0] if direction == "to" else types[1]
    return _linked_objects(session, table, direction, session.type_for_lookup(own_type).canonical_key(key), paging)


def all_links(session: Session, type_: str, key: str, paging: Paging) -> Iterator[LinkedObjects]:
    """Yield the first objects of each link and direction in which an object has any. `key` is its present key."""
    for link, directions in link_directions(session, type_).items():
        table = Namespace.LINKS.table(link)
        for direction in directions if session.policy.can_read(table) else ():
            if (linked := _linked_objects(session, table, direction, key, paging)).page.total:
                yield linked


def link_directions(session: Session, type_: str) -> dict[str, list[Direction]]:
    """Return the links that a type has an end in, whoever may read them, with the directions that lead away from it."""
    found: dict[str, list[Direction]] = {}
    for table in map(TableName.parse, sorted(session.time.head.states)):
        ends = session.tables.link_ends(Namespace.LINKS.table(table.name)) if table.is_link else ()
        for direction, end in zip(_DIRECTIONS, ends, strict=False):
            if end == type_ and table.version is None:
                found.setdefault(table.name, []).append(direction)
    return found


def other_type(session: Session, link: str, direction: Direction) -> str:
    """Return the type that a link leads to in a direction."""
    from_type, to_type = session.tables.link_ends(Namespace.LINKS.table(link))
    return to_type if direction == "to" else from_type


def visible_link_properties(session: Session, link: str, version: int | None) -> list[PropertyDef]:
    properties = link_properties(session, link, version)
    masked = session.policy.mask_of(Namespace.LINKS.table(link)).properties if properties else frozenset()
    return [prop for prop in properties if prop.name not in masked]


def read_linked(objects: VisibleObjects, key: str, way: LinkWay, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """Return the objects that one is linked to, each with its `key`, its `properties` and those of the `link`."""
    session, link, direction = objects.session, way.link, way.direction
    links = _links_in_version_sql(session, link, way.link_version)
    type_ = other_type(session, link, direction)
    others = VisibleObjects.of(session, f"{type_}@{way.other_version}" if way.other_version else type_)
    others.require_keys()
    present_key = objects.present_key(objects.get(key)[0])
    own_end, other_end = LINK_ENDS if direction == "to" else LINK_ENDS[::-1]
    own_links = (
        f"FROM ({links}) WHERE {own_end} = TRY_CAST({literal(present_key)} AS {objects.model.key_properties[0].type})"
    )
    if not others.has_present_keys:
        pairs = f"({others.key_pairs_sql()}) k ON k.present_key = l.{other_end}"
        own_links = f"SELECT l.* REPLACE (k.own_key AS {other_end}) FROM ({own_links}) l JOIN {pairs}"

    names = [prop.name for prop in visible_link_properties(session, link, way.link_version)]
    existing = f"FROM ({own_links}) l SEMI JOIN ({others.sql}) o ON o.{ident(others.key.name)} = l.{other_end}"
    columns = ", ".join([f"{other_end}::TEXT", *map(ident, names)])
    rows = session.engine.rows(
        f"SELECT {columns} FROM ({existing}) e ORDER BY e.{other_end} LIMIT {limit} OFFSET {offset}"
    )
    found = others.read([row[0] for row in rows], others.properties)
    return [
        {"key": other, "properties": found[other], "link": dict(zip(names, values, strict=True))}
        for other, *values in rows
    ]


def _links_in_version_sql(session: Session, link: str, version: int | None) -> str:
    """Return the query for a link's visible properties in one version, between the present keys of its ends.

    A migration of a type's key makes a new version of its links too.
    """
    table = Namespace.LINKS.table(link)
    # This also refuses a role that may not read the link, in any version.
    links = session.table_sql(table)
    if version is None:
        return links
    published = session.tables.published[table]
    present = {end: f"{INTERNAL_PREFIX}{end}" for end in LINK_ENDS}
    copies = ", ".join(f"{end} AS {copy}" for end, copy in present.items())
    with_copies = f"SELECT *, {copies} FROM ({published.objects_sql(session.time.valid)})"
    columns = [f"{copy} AS {end}" for end, copy in present.items()]
    columns += [ident(prop.name) for prop in visible_link_properties(session, link, version)]
    earlier = downgrade_sql(published.model, with_copies, version, list(present.values()))
    return f"SELECT {', '.join(columns)} FROM ({earlier})"


def _linked_objects(session: Session, table: str, direction: Direction, key: str, paging: Paging) -> LinkedObjects:
    engine, link = session.engine, TableName.parse(table).name
    own_end, other_end = LINK_ENDS if direction == "to" else LINK_ENDS[::-1]
    links = engine.materialize(f"FROM ({session.table_sql(table)}) WHERE {own_end}::TEXT = {literal(key)}")
    total = engine.count(f"FROM {links}")
    paging = paging.within(total)
    properties = link_properties(session, link)
    masked = session.policy.mask_of(table).properties if properties else frozenset()

    columns = ", ".join([other_end, *as_text_columns(properties)])
    items = []
    for row in engine.sample(f"SELECT {columns} FROM {links} ORDER BY ALL {paging.sql}", paging.size):
        values = {prop.name: mask_if(row[prop.name], prop.name in masked) for prop in properties}
        items.append({"key": row[other_end], "properties": values})
    return LinkedObjects(link, direction, other_type(session, link, direction), Page(items, total, paging))


def referrers(session: Session, type_: str, key: str, paging: Paging) -> Iterator[Referrers]:
    """Yield the first objects of each reference that points to an object, unless a link already lists them."""
    session.type_for_lookup(type_)
    links = filter(None, (ReferenceLink.from_notes(state.notes) for state in session.time.head.states.values()))
    with_link = {(link.table, column) for link in links for column in link.columns}
    for table, published in sorted(session.tables.published.items()):
        model = published.model
        if model.is_link or not session.policy.can_read(table) or not model.references:
            continue
        for prop in VisibleObjects.of(session, model.name).properties:
            if prop.target and prop.target.name == type_ and (table, prop.name) not in with_link:
                where = {prop.name: {"eq": key}}
                page = list_objects(session, model.name, ObjectQuery(where, select=()), paging)
                if page.total:
                    yield Referrers(model.name, prop.name, where, page)
