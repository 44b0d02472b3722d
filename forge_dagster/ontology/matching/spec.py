"""A type's `identity` as users write it, and the document that holds its trained weights.

The fields of these models go into stored digests, including those that are left at their default.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forge_dagster.config.spec import Names, Spec
from forge_dagster.ontology.matching.comparison_kinds import EDITION, KINDS, Tolerance

# Validation and the JSON schema know the registered kinds. A type checker cannot, and sees any text.
if TYPE_CHECKING:
    KindName = str
else:
    KindName = Literal[tuple(KINDS)]


class Comparison(Spec):
    """How to compare one property."""

    kind: KindName
    tolerance: str | None = None
    """A duration for a date, a difference or a percentage for a number, and m or km for a location."""

    @model_validator(mode="after")
    def _validate_tolerance(self) -> Self:
        self.parse_tolerance()
        return self

    def parse_tolerance(self) -> Tolerance | None:
        """Return the tolerance as its kind reads it. Raise ValueError if the kind does not accept it."""
        if self.tolerance is None:
            return None
        parse = KINDS[self.kind].parse_tolerance
        if parse is None:
            *others, last = (f"a {name}" for name, kind in KINDS.items() if kind.parse_tolerance)
            raise ValueError(f"Only {', '.join(others)} and {last} have a tolerance. Remove it.")
        return parse(self.tolerance)


def _expand_kind(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value


#: A comparison may be written as its kind alone.
_Comparison = Annotated[Comparison, BeforeValidator(_expand_kind, json_schema_input_type=KindName | Comparison)]


class Match(Spec):
    """Merges records whose values are similar enough."""

    compare: dict[str, _Comparison] = Field(min_length=1)
    """The kind of comparison for each property."""
    block: tuple[Names, ...] | None = Field(None, min_length=1)
    """Only records that agree in all properties of one of these are compared. FORGE chooses where this is absent."""
    link_above: float = Field(0.9, gt=0, le=1)
    """Pairs with at least this probability are merged."""
    never_below: float = Field(0.5, ge=0, le=1)
    """Pairs between this probability and link_above wait for review."""
    distinct_within: Names = ()
    """Mappings that hold no duplicates."""
    max_pairs: int | None = Field(None, gt=0)
    """How many pairs the blocks may give."""

    @model_validator(mode="after")
    def _validate_thresholds(self) -> Self:
        if self.never_below > self.link_above:
            raise ValueError(f"never_below, {self.never_below}, is above link_above. Lower it.")
        return self


class Identity(Spec):
    """Tells which records with different keys are the same object."""

    keys: Names = ()
    """Identifiers, such as a VAT number. Records with an equal value in one of them are one object."""
    max_shared: int = Field(10, ge=2, le=1000)
    """An identifier that more records share than this is taken for a placeholder, and merges none."""
    crosswalk: str | None = None
    """A dataset with the columns left_record and right_record."""
    match: Match | None = None


Bits = Annotated[float, Field(ge=-50, le=50)]


class Weights(Spec):
    """The weights of a match model, in bits, which add up to log2 of a pair's odds. They hold no record's value."""

    weights: str
    """The object type."""
    edition: int = Field(1, ge=1, le=EDITION)
    """The edition of FORGE's comparisons that it was trained with, and goes on using."""
    records: int = Field(ge=0)
    """How many records it was trained on."""
    prior: Bits
    """The bits that every pair starts with."""
    term_frequencies: bool = True
    """Whether an equal value counts for more the rarer it is."""
    blocks: tuple[Names, ...] = ()
    """The blocking rules that FORGE chose. A rule may use a part of a property, as in name.start."""
    largest_block: int = Field(0, ge=0)
    """A value that more records share than this makes no block."""
    levels: dict[str, dict[str, Bits]]
    """The bits of each level of each compared property."""
    rivals: dict[str, Bits] = Field(default_factory=dict)
    """Under distinct_within: the bits for how a pair ranks among the other pairs of its two records."""

    def stored_form(self) -> dict[str, Any]:
        """Return the fields for a digest or a file, without the later ones while they have their defaults."""
        unused = {name for name, is_used in (("edition", self.edition > 1), ("rivals", self.rivals)) if not is_used}
        return self.model_dump(mode="json", exclude=unused)
