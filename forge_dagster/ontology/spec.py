"""The YAML documents that declare object types, links and mappings.

The docstrings of fields appear in the JSON schema, and so in users' editors.
"""

from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from forge_dagster.config.read_settings import Zone
from forge_dagster.config.spec import Markings, Names, Spec
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import closest_match
from forge_dagster.ontology.matching.spec import Identity
from forge_dagster.ontology.property_types import PROPERTY_TYPES, PropertyType

#: The two properties that every link has. Together they are its key.
LINK_ENDS = ("from_key", "to_key")
#: The keys of a declaration that only some types of property take.
_TYPE_SETTINGS = ("min", "max", "unit", "scale", "pattern", "values", "to")

if TYPE_CHECKING:
    _PropertyTypeName = str
else:
    _PropertyTypeName = Literal[*PROPERTY_TYPES]


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, date):
        return str(value)
    return value


#: Text that also accepts `true` and `2024-01-01`, which YAML reads as a boolean and a date.
YamlText = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]


class ResolveRule(Spec):
    """Which value wins if several records give one."""

    by: Literal["latest", "quality", "leading"] = "leading"
    leading: Names = ()
    """Mappings, the most trusted first."""


def _expand_resolve(value: Any) -> Any:
    """Accept `latest`, `quality` and `{leading: [...]}`. Users do not write the key `by`."""
    if value in ("latest", "quality"):
        return {"by": value}
    if isinstance(value, dict) and value and "by" not in value:
        return value
    message = "resolve takes latest, quality or {leading: [MAPPING, ...]}."
    if isinstance(value, str) and (meant := closest_match(value, ("latest", "quality"))):
        message += f' Did you mean "{meant}"?'
    raise ValueError(message)


def _expand_enum_values(value: Any) -> Any:
    """Accept a list of values, or values with their meanings. A missing meaning becomes empty text."""
    if isinstance(value, list):
        return {str(_as_text(item)): "" for item in value}
    if isinstance(value, dict):
        return {item: meaning or "" for item, meaning in value.items()}
    return value


_ResolveInput = Literal["latest", "quality"] | dict[Literal["leading"], str | list[str]]
_Resolve = Annotated[ResolveRule, BeforeValidator(_expand_resolve, json_schema_input_type=_ResolveInput)]
_EnumValues = Annotated[
    dict[str, YamlText], BeforeValidator(_expand_enum_values, json_schema_input_type=list[Any] | dict[str, Any])
]


class TypedValueSpec(Spec):
    """The type and the limits of a property, or of an action's parameter."""

    type: _PropertyTypeName
    description: str = ""
    required: bool = False
    """An object without a value is withheld. No single mapping has to give one."""
    many: bool = False
    """Whether it holds a set of values. The type and the limits apply to each of them."""
    unit: str | None = None
    """A unit that Pint knows, or a currency code."""
    scale: int | None = Field(None, ge=0, le=18)
    """Makes a number an exact decimal with this many places."""
    min: Any = None
    max: Any = None
    pattern: str | None = None
    """A regular expression for the whole value."""
    values: _EnumValues | None = Field(None, min_length=1)
    """An enum's values: a list, or each with its meaning."""
    to: str | None = None
    """The type that a reference points to."""

    @property
    def property_type(self) -> PropertyType:
        return PROPERTY_TYPES[self.type]

    @property
    def storage_type(self) -> str:
        """The DuckDB type of one value. Do not ask a reference, which has the type of its target's key."""
        if self.scale is not None:
            return f"DECIMAL(38,{self.scale})"
        assert self.property_type.storage is not None
        return self.property_type.storage

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        for key in _TYPE_SETTINGS:
            if getattr(self, key) is not None and key not in self.property_type.settings:
                fitting = next(name for name, other in PROPERTY_TYPES.items() if key in other.settings)
                raise ValueError(f"{key} does not apply to {self.type}. Remove it, or write type: {fitting}.")
        for key, message in self.property_type.required_settings.items():
            if getattr(self, key) is None:
                raise ValueError(message)
        if self.many and (instead := self.property_type.instead_of_many):
            raise ValueError(f"A {self.type} cannot have many: true. {instead}.")
        return self

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        for key, bound in (("min", self.min), ("max", self.max)):
            if bound is not None and type(bound) not in self.property_type.bound_types:
                hint = f"Write it without quotes, as in {self.property_type.bound_example}."
                raise ValueError(f'{key}: "{bound}" is not a valid {self.type}. {hint}')
        if isinstance(self.min, int | Decimal) and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so no value would fit.")
        return self


class Property(TypedValueSpec):
    """A property of an object type or link."""

    markings: Markings = ()
    unmark: Markings = ()
    """Markings that it does not inherit from the columns that it is made of."""
    resolve: _Resolve | None = None
    derived: YamlText | None = None
    """SQL over the other properties."""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.derived is not None and self.resolve is not None:
            raise ValueError("A derived property has no values to resolve. Remove resolve.")
        if self.many and self.resolve is not None:
            raise ValueError("With many: true it holds the values of all records, so none has to win. Remove resolve.")
        if contradictory := set(self.markings) & set(self.unmark):
            raise ValueError(f"{min(contradictory)} is in both markings and unmark. Remove one of them.")
        return self


def with_link_ends(between: tuple[str, ...], properties: dict[str, Property]) -> dict[str, Property]:
    """Return the properties, preceded by a reference for each end of a link. An object type has no `between`."""
    ends = {end: Property(type="reference", to=name) for end, name in zip(LINK_ENDS, between, strict=False)}
    return {**ends, **{name: spec for name, spec in properties.items() if name not in ends}}


class TypeBodySpec(Spec):
    """The keys that object types, links and the entries of the lock file share."""

    description: str = ""
    properties: dict[str, Property] = {}
    rules: dict[str, YamlText] = {}
    """Conditions over the properties. An object or link that breaks one is withheld."""


class VersionedTypeSpec(TypeBodySpec):
    """The keys that object types and links share."""

    retired: tuple[int, ...] = ()
    """Old versions that can no longer be read or named."""


class ObjectType(VersionedTypeSpec):
    """A kind of thing in the business, such as Customer."""

    object: str
    key: str
    """The property that identifies an object."""
    properties: dict[str, Property] = Field(min_length=1)
    identity: Identity | None = None
    """How records with different keys are found to be one object."""


class Link(VersionedTypeSpec):
    """A relationship between two object types."""

    link: str
    between: tuple[str, ...]
    """The types of from_key and to_key."""
    cardinality: Literal["one_to_one", "one_to_many", "many_to_many"]
    via: str | None = None
    """TYPE.PROPERTY: the reference that stores the link, unless it is many_to_many."""

    @field_validator("between")
    @classmethod
    def _validate_ends(cls, types: tuple[str, ...]) -> tuple[str, ...]:
        if len(types) != len(LINK_ENDS):
            raise ValueError("A link is between two types, as in between: [Employee, Customer].")
        return types

    @model_validator(mode="after")
    def _validate_via(self) -> Self:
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
    """One column. There may be several for a property with many: true, or with keyed_by for the parts of a key."""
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
    """For a reference: the value is a record key of this mapping of the target, and not the target's own key."""

    @model_validator(mode="after")
    def _validate_one_input(self) -> Self:
        inputs = [bool(self.column), self.sql is not None, self.lon is not None or self.lat is not None]
        if sum(inputs) != 1 or (self.lon is None) != (self.lat is None):
            raise ValueError("Give one of column, sql, or lon with lat.")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it names directly. Those inside `sql` are not among them."""
        if self.lon is not None and self.lat is not None:
            return self.lon, self.lat
        return self.column


def _expand_column(value: Any) -> Any:
    return {"column": value} if isinstance(value, str | list) else value


def _expand_quality(value: Any) -> Any:
    return {"sql": str(value)} if isinstance(value, int | Decimal) else _expand_column(value)


_Field = Annotated[FieldSpec, BeforeValidator(_expand_column, json_schema_input_type=str | list[str] | FieldSpec)]
_Quality = Annotated[FieldSpec, BeforeValidator(_expand_quality, json_schema_input_type=float | str | FieldSpec)]


class MappingSpec(Spec):
    """How the rows of a dataset become records of an object type or a many-to-many link."""

    mapping: str
    object: str | None = None
    """A type, or the version of it that the mapping gives, as in Customer@2."""
    link: str | None = None
    description: str = ""
    reads: str
    """Any dataset."""
    key: Names
    """The columns that identify a record."""
    valid_from: _Field | None = None
    valid_to: _Field | None = None
    quality: _Quality | None = None
    """A number or a column. The highest wins a property that resolves by quality."""
    on_invalid: Literal["reject", "abort"] = "reject"
    properties: dict[str, _Field]

    @model_validator(mode="after")
    def _validate_one_target(self) -> Self:
        if (self.object is None) == (self.link is None):
            raise ValueError("A mapping feeds one thing. Give either object or link.")
        return self

    @property
    def target_name(self) -> str:
        """The type or link as it is written, perhaps with a version."""
        return self.object or self.link or ""

    @property
    def table(self) -> str:
        """The table that it feeds, without a version."""
        namespace = Namespace.LINKS if self.object is None else Namespace.OBJECTS
        return namespace.table(self.target_name.partition("@")[0])
