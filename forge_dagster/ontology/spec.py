"""The documents under ontology/."""

from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from forge_dagster.config.read_settings import Zone
from forge_dagster.config.spec import Markings, Names, Spec
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.matching.spec import Identity

#: The ends of a link.
LINK_ENDS = ("from_key", "to_key")
_RANGED = {"integer": (int,), "number": (int, Decimal), "date": (date,), "timestamp": (date, datetime)}
_APPLIES_TO = {
    **dict.fromkeys(("min", "max"), tuple(_RANGED)),
    **dict.fromkeys(("unit", "scale"), ("number",)),
    "pattern": ("text",),
    "values": ("enum",),
    "to": ("reference",),
}


def _text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, date) else value


#: YAML reads `true` and `2024-01-01` as other things than text.
YamlText = Annotated[str, BeforeValidator(_text, json_schema_input_type=str | float | bool)]


class ResolveRule(Spec):
    """Which value wins where several hold."""

    by: Literal["latest", "quality", "leading"] = "leading"
    leading: Names = ()
    """Mappings, the most trusted first."""


def _resolve(value: Any) -> Any:
    if value in ("latest", "quality"):
        return {"by": value}
    if not isinstance(value, dict) or not value or "by" in value:
        hint = suggest(value, ("latest", "quality")) if isinstance(value, str) else ""
        meant = f" {hint}" if hint.endswith("?") else ""
        raise ValueError(f"resolve takes latest, quality or {{leading: [MAPPING, ...]}}.{meant}")
    return value


def _meanings(value: Any) -> Any:
    if isinstance(value, list):
        return {str(_text(item)): "" for item in value}
    return {key: item or "" for key, item in value.items()} if isinstance(value, dict) else value


_ResolveInput = Literal["latest", "quality"] | dict[Literal["leading"], str | list[str]]
_Meanings = Annotated[
    dict[str, YamlText], BeforeValidator(_meanings, json_schema_input_type=list[Any] | dict[str, Any])
]


class TypedValueSpec(Spec):
    """What a property and an action's parameter share."""

    type: Literal["text", "integer", "number", "boolean", "date", "timestamp", "enum", "geometry", "reference"]
    description: str = ""
    required: bool = False
    """An object without a value is withheld. No single mapping has to give one."""
    unit: str | None = None
    """A unit that Pint knows, or a currency code."""
    scale: int | None = Field(None, ge=0, le=18)
    """Makes a number an exact decimal with this many places."""
    min: Any = None
    max: Any = None
    pattern: str | None = None
    """A regular expression for the whole value."""
    values: _Meanings | None = Field(None, min_length=1)
    """An enum's values: a list, or each with its meaning."""
    to: str | None = None
    """The type that a reference points to."""

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        for key, types in _APPLIES_TO.items():
            if getattr(self, key) is not None and self.type not in types:
                raise ValueError(f"{key} does not apply to {self.type}. Remove it, or write type: {types[0]}.")
        if self.type == "enum" and self.values is None:
            raise ValueError("An enum needs its values, as in values: [retail, trade].")
        if self.type == "reference" and self.to is None:
            raise ValueError("A reference needs its target, as in to: Customer.")
        return self

    @model_validator(mode="after")
    def _range(self) -> Self:
        for key, bound in (("min", self.min), ("max", self.max)):
            if bound is not None and type(bound) not in _RANGED.get(self.type, ()):
                form = "2024-01-31" if self.type in ("date", "timestamp") else "10"
                raise ValueError(f'{key}: "{bound}" is not a valid {self.type}. Write it without quotes, as in {form}.')
        if isinstance(self.min, int | Decimal) and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so no value would fit.")
        return self


class Property(TypedValueSpec):
    markings: Markings = ()
    unmark: Markings = ()
    """Markings that it does not take from what it is made of."""
    resolve: Annotated[ResolveRule, BeforeValidator(_resolve, json_schema_input_type=_ResolveInput)] | None = None
    derived: YamlText | None = None
    """SQL over the other properties."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.derived is not None and self.resolve is not None:
            raise ValueError("A derived property has no values to resolve. Remove resolve.")
        for marking in set(self.markings) & set(self.unmark):
            raise ValueError(f"{marking} is in both markings and unmark. Remove one of them.")
        return self


def with_link_ends(between: tuple[str, ...], properties: dict[str, Property]) -> dict[str, Property]:
    """A link's ends are references."""
    ends = {end: Property(type="reference", to=name) for end, name in zip(LINK_ENDS, between, strict=False)}
    return {**ends, **{name: spec for name, spec in properties.items() if name not in ends}}


class TypeBodySpec(Spec):
    """What object types and links share."""

    description: str = ""
    properties: dict[str, Property] = {}
    rules: dict[str, YamlText] = {}
    """Conditions over the properties. Whatever breaks one is withheld."""


class VersionedTypeSpec(TypeBodySpec):
    retired: tuple[int, ...] = ()
    """Old versions that can no longer be read or named."""


class ObjectType(VersionedTypeSpec):
    object: str
    key: str
    """The property that identifies an object."""
    properties: dict[str, Property] = Field(min_length=1)
    identity: Identity | None = None
    """How records with different keys are found to be one object."""


class Link(VersionedTypeSpec):
    link: str
    between: tuple[str, ...]
    """The types of from_key and to_key."""
    cardinality: Literal["one_to_one", "one_to_many", "many_to_many"]
    via: str | None = None
    """TYPE.PROPERTY: the reference that holds a link that is not many_to_many."""

    @field_validator("between")
    @classmethod
    def _two_ends(cls, types: tuple[str, ...]) -> tuple[str, ...]:
        if len(types) != len(LINK_ENDS):
            raise ValueError("A link is between two types, as in between: [Employee, Customer].")
        return types

    @model_validator(mode="after")
    def _held_one_way(self) -> Self:
        if self.cardinality == "many_to_many" and self.via is not None:
            raise ValueError("A many_to_many link has mappings of its own. Remove via.")
        if self.cardinality != "many_to_many" and self.via is None:
            raise ValueError(f"A {self.cardinality} link names its reference, as in via: {self.between[1]}.PROPERTY.")
        if self.via is not None and (self.properties or self.rules):
            raise ValueError("Only a many_to_many link has properties and rules. Put these on the type.")
        return self


class FieldSpec(Spec):
    """Where a mapping takes a value from, and how it converts it."""

    column: Names = ()
    """Several only with keyed_by, for a record key of several columns."""
    sql: YamlText | None = None
    lon: str | None = None
    lat: str | None = None
    unit: str | None = None
    """The unit that the source uses."""
    timezone: Zone | None = None
    """The zone of times without an offset."""
    values: dict[str, YamlText | None] | None = None
    """What each of the source's values stands for. Any other is refused."""
    keyed_by: str | None = None
    """A mapping of the reference's target, whose record key the value is."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        origins = [bool(self.column), self.sql is not None, self.lon is not None or self.lat is not None]
        if sum(origins) != 1 or (self.lon is None) != (self.lat is None):
            raise ValueError("Give one of column, sql, or lon with lat.")
        if self.column[1:] and (self.keyed_by is None or self.values is not None):
            raise ValueError("Several columns need keyed_by, and take no values. Combine them with sql.")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.lon, self.lat) if self.lon is not None and self.lat is not None else self.column


def _column(value: Any) -> Any:
    return {"column": value} if isinstance(value, str) else value


def _quality(value: Any) -> Any:
    return {"sql": str(value)} if isinstance(value, int | Decimal) else _column(value)


_Feed = Annotated[FieldSpec, BeforeValidator(_column, json_schema_input_type=str | FieldSpec)]


class MappingSpec(Spec):
    mapping: str
    object: str | None = None
    """A type, or the version of it that the mapping gives, as in Customer@2."""
    link: str | None = None
    description: str = ""
    reads: str
    """Any dataset."""
    key: Names
    """The columns that identify a record."""
    valid_from: _Feed | None = None
    valid_to: _Feed | None = None
    quality: Annotated[FieldSpec, BeforeValidator(_quality, json_schema_input_type=float | str | FieldSpec)] | None = (
        None
    )
    """A number or a column. The highest wins a property that resolves by quality."""
    on_invalid: Literal["reject", "abort"] = "reject"
    properties: dict[str, _Feed]

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.object is None) == (self.link is None):
            raise ValueError("A mapping feeds one thing. Give either object or link.")
        return self

    @property
    def target_name(self) -> str:
        """The type or link as it is written, perhaps with a version."""
        return self.object or self.link or ""

    @property
    def table(self) -> str:
        return f"{'links' if self.object is None else 'objects'}.{self.target_name.partition('@')[0]}"
