"""A type's `identity`, and the document that holds its trained weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forge_dagster.config.spec import Names, Spec, parse_duration

ComparisonKindName = Literal["name", "code", "address", "date", "text", "email", "phone", "number", "location", "exact"]


class Comparison(Spec):
    kind: ComparisonKindName
    tolerance: str | None = None
    """A duration for a date, a difference or a percentage for a number, and m or km for a location."""

    @model_validator(mode="after")
    def _valid_tolerance(self) -> Self:
        _ = self.tolerance_value
        return self

    @property
    def tolerance_value(self) -> float | None:
        """The tolerance in seconds, metres, the number's own unit or percent."""
        if self.tolerance is None:
            return None
        if self.kind == "date":
            return parse_duration(self.tolerance).total_seconds()
        units = {"number": {"%": 1, "": 1}, "location": {"km": 1000, "m": 1}}.get(self.kind)
        if units is None:
            raise ValueError("Only a date, a number and a location have a tolerance. Remove it.")
        for unit, factor in units.items():
            number = self.tolerance.removesuffix(unit).strip()
            if self.tolerance.endswith(unit) and number.isascii() and number.replace(".", "", 1).isdigit():
                return float(number) * factor
        example = "5% or 0.5" if self.kind == "number" else "200m or 2km"
        raise ValueError(f'"{self.tolerance}" is no tolerance for a {self.kind}. Write it as in {example}.')


def _kind(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value


_Comparison = Annotated[Comparison, BeforeValidator(_kind, json_schema_input_type=ComparisonKindName | Comparison)]


class Match(Spec):
    compare: dict[str, _Comparison] = Field(min_length=1)
    block: tuple[Names, ...] | None = Field(None, min_length=1)
    """Only records that agree in all properties of one of these are compared. FORGE chooses where this is absent."""
    link_above: float = Field(0.9, gt=0, le=1)
    never_below: float = Field(0.5, ge=0, le=1)
    distinct_within: Names = ()
    """Mappings that hold no duplicates."""
    max_pairs: int | None = Field(None, gt=0)
    """How many pairs the blocks may give."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.never_below > self.link_above:
            raise ValueError(f"never_below, {self.never_below}, is above link_above. Lower it.")
        return self


class Identity(Spec):
    keys: Names = ()
    """Properties in which equal values are one object."""
    max_shared: int = Field(10, ge=2, le=1000)
    """A value of one of the keys that more records share is a placeholder."""
    crosswalk: str | None = None
    """A dataset with the columns left_record and right_record."""
    match: Match | None = None


Bits = Annotated[float, Field(ge=-50, le=50)]


class Weights(Spec):
    """A match model. A pair's bits add up to the binary logarithm of its odds. It holds no value of any record."""

    weights: str
    """The object type."""
    records: int = Field(ge=0)
    """How many it was made for."""
    prior: Bits
    """What every pair starts with."""
    term_frequencies: bool = True
    """Whether an equal value counts for more the rarer it is."""
    blocks: tuple[Names, ...] = ()
    """Those that FORGE chose. A property may be followed by the part of it that counts, as in name.start."""
    largest_block: int = Field(0, ge=0)
    """A value that more records share makes no block."""
    levels: dict[str, dict[str, Bits]]
