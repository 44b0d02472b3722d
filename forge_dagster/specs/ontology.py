"""The documents under ontology/."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forge_dagster.specs.base import Names, Spec


class Property(Spec):
    type: Literal["text", "integer", "number", "boolean", "date", "timestamp"]
    required: bool = False
    scale: int | None = Field(None, ge=0, le=18)
    """Makes a number an exact decimal with this many places."""
    description: str = ""

    @model_validator(mode="after")
    def _scale_of_number(self) -> Self:
        if self.scale is not None and self.type != "number":
            raise ValueError("Only a number has a scale. Remove it, or write type: number.")
        return self


class ObjectType(Spec):
    object: str
    description: str = ""
    key: str
    """The property that identifies an object."""
    properties: dict[str, Property] = Field(min_length=1)


class Feed(Spec):
    """Where a mapping takes a property's value from."""

    column: str | None = None
    sql: str | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.column is None) == (self.sql is None):
            raise ValueError("Give either column or sql.")
        return self


def _column(value: Any) -> Any:
    return {"column": value} if isinstance(value, str) else value


class ObjectMapping(Spec):
    mapping: str
    object: str
    reads: str
    """Any dataset."""
    key: Names
    """The columns that identify a record."""
    on_invalid: Literal["reject", "abort"] = "reject"
    properties: dict[str, Annotated[Feed, BeforeValidator(_column, json_schema_input_type=str | Feed)]]


#: A document's first key says what it is.
DOCUMENTS: dict[str, type[ObjectType] | type[ObjectMapping]] = {"object": ObjectType, "mapping": ObjectMapping}
