"""The terms in which a kind of comparison is described, and how such a description is applied to one property.

A kind is a `ComparisonTemplate`. It computes *features* for each record, such as a normalised name and its first word.
It then sorts each pair of records into a *level*, such as "same" or "one slip". Each level is worth some bits of
evidence for or against a match (the Fellegi-Sunter model).

Templates are SQL with a shorthand for columns. For the first compared property, whose column is `f0`:

    @given     f0_given     the value as the source gave it, as text
    @          f0           its normal form, which is the feature ""
    @first     f0_first     the feature "first"
    A, B       f0_l, f0_r   in a level's condition: the normal form in each of the two records
    A.first    f0_first_l   and one of their other features

So a template must not hold an @, or a capital A or B by itself, for any other purpose. Feature names are lower case.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from forge_dagster.ontology.matching.normalization import is_placeholder_sql

#: A token stands for a word. It is the word's hash, with the square of its rarity in this many low bits.
RARITY_BITS = 12
#: Functions that conditions may use:
#: `_forge_mass` adds up the squared rarities of some tokens.
#: `_forge_overlap` is the cosine similarity of two lists of tokens.
#: `_forge_slip` tells whether two texts differ by one typing error, with the cheap tests first.
#: `_forge_metres` is the distance between two points on the earth.
MACROS = f"""
    CREATE OR REPLACE MACRO _forge_mass(tokens) AS
        coalesce(list_sum(list_transform(tokens, lambda token: token & {(1 << RARITY_BITS) - 1})), 0);
    CREATE OR REPLACE MACRO _forge_overlap(a, b, mass_a, mass_b) AS
        _forge_mass(list_intersect(a, b)) / sqrt(mass_a * mass_b);
    CREATE OR REPLACE MACRO _forge_slip(a, b) AS
        CASE WHEN abs(length(a) - length(b)) > 1 THEN false
             WHEN levenshtein(a, b) > 2 THEN false ELSE damerau_levenshtein(a, b) = 1 END;
    CREATE OR REPLACE MACRO _forge_metres(lon_a, lat_a, lon_b, lat_b) AS
        12742000 * asin(least(1, sqrt(pow(sin(radians(lat_a - lat_b) / 2), 2)
            + cos(radians(lat_a)) * cos(radians(lat_b)) * pow(sin(radians(lon_a - lon_b) / 2), 2))));
"""
#: The name of every kind's first level. An equal value counts for more the rarer it is.
SAME = "same"
#: The name of the level for values that have nothing in common.
DIFFERENT = "different"
#: The condition of a kind's last level, which takes all remaining pairs.
ELSE = "ELSE"
#: The similarity of the two records' words, from 0 to 1. Rare words count for more.
OVERLAP = "_forge_overlap(A.tokens, B.tokens, A.mass, B.mass)"


def words_overlap(at_least: float) -> str:
    """Return the condition that the overlap reaches a threshold. A cheaper test rules out most pairs first."""
    return f"list_has_any(A.tokens, B.tokens) AND {OVERLAP} >= {at_least}"


@dataclass(frozen=True)
class Level:
    """One way in which two values can agree. A pair gets the first level whose condition holds."""

    #: It is stored in weights, and shown as evidence.
    name: str
    condition: str
    #: Until the model is trained: the fraction of true matches that reach this level.
    m: float
    #: The same for pairs of unrelated records. The level is worth log2(m / u) bits.
    u: float
    #: Whether it marks two different things, such as two flats. It then gets the bits of "different".
    contradicts: bool = False
    #: For a level that is nearly as good as equal values: how many times as often as those it comes about by chance.
    by_chance: float | None = None

    @property
    def agrees(self) -> bool:
        """Whether it speaks clearly for a match, going by its defaults."""
        return self.m >= 8 * self.u


def with_different_level(*levels: Level) -> list[Level]:
    """Return the levels followed by "different", which gets all other pairs and what is left of `m` and `u`."""
    m = round(1 - sum(level.m for level in levels), 6)
    u = round(1 - sum(level.u for level in levels), 6)
    return [*levels, Level(DIFFERENT, ELSE, m, u)]


@dataclass(frozen=True)
class Part:
    """A looser form of a value, such as its first letters. Blocks on it bring together values with a typing error."""

    sql: str
    #: Whether the SQL gives a list, in which case the record joins one block for each item.
    is_list: bool = False
    #: Whether FORGE's own rules also combine it with other properties.
    is_combined: bool = True


@dataclass(frozen=True)
class Lookup:
    """A feature that needs a Python library. The function is called once for each distinct value that is not NULL."""

    #: SQL for a text.
    argument: str
    function: Callable[[str], str | None]


@dataclass(frozen=True)
class ComparisonTemplate:
    """How to compare one kind of value, in the shorthand that this module's docstring explains."""

    #: SQL by the feature's name. Each may use those before it. One must be "", which is NULL for a missing value.
    features: Mapping[str, str | Lookup]
    #: From `SAME` to a level with the condition `ELSE`.
    levels: Sequence[Level]
    parts: Mapping[str, Part] = field(default_factory=dict)
    #: SQL for a list of distinct words. With it, conditions can use the features `tokens` and `mass`.
    words: str | None = None
    #: SQL for a text. With it, the levels after `SAME` are equal steps of its similarity, which `grams` explains.
    gram_text: str | None = None
    #: Further comparisons of the same value, each of which adds bits of its own.
    details: Mapping[str, "ComparisonTemplate"] = field(default_factory=dict)
    #: Whether a value consists of words whose frequencies tell how often it would recur by chance.
    has_telling_words: bool = False
    #: Whether a difference usually means two objects, as with names. Prices or descriptions differ between matches too.
    identifies: bool = True


@dataclass(frozen=True, kw_only=True)
class ComparedField(ComparisonTemplate):
    """A template applied to one property. Its SQL, and the keys of its `features`, are real column names.

    It has no levels if the property is only blocked on.
    """

    #: The property's name. For one of its `details` that is followed by the detail's, as in `title.numbers`.
    name: str
    #: The column with its normal form, such as `f0`. Those of its other features begin with this.
    column: str

    @property
    def property_name(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_detail(self) -> bool:
        return self.name != self.property_name

    @property
    def is_missing_sql(self) -> str:
        """The condition that one record of a pair has no value, or a placeholder such as "n/a"."""
        return " OR ".join(f"{self.column}_{side} IS NULL OR {self.column}_void_{side}" for side in "lr")

    def needs_column(self, feature: str) -> bool:
        """Return whether a feature must be stored. The others are only steps in computing later features."""
        if feature in (self.column, f"{self.column}_void"):
            return True
        conditions = [level.condition for level in self.levels]
        parts = [part.sql for part in self.parts.values()]
        return any(feature in sql for sql in (*conditions, *parts, self.words or "", self.gram_text or ""))


def scored_fields(fields: Sequence[ComparedField]) -> list[ComparedField]:
    """Return the fields that count towards a score, leaving out those that are only blocked on."""
    return [field for field in fields if field.levels]


def apply_template(template: ComparisonTemplate, name: str, column: str) -> ComparedField:
    """Return the field that compares a property by a template. It gains the feature `void`, true for a placeholder."""
    features = {**template.features, "void": is_placeholder_sql("@given")}
    return ComparedField(
        name=name,
        column=column,
        features={_expand(f"@{key}", column): _expand_feature(feature, column) for key, feature in features.items()},
        levels=[replace(level, condition=_expand(level.condition, column)) for level in template.levels],
        parts={key: replace(part, sql=_expand(part.sql, column)) for key, part in template.parts.items()},
        words=_expand(template.words, column) if template.words else None,
        gram_text=_expand(template.gram_text, column) if template.gram_text else None,
        has_telling_words=template.has_telling_words,
        identifies=template.identifies,
    )


def _expand_feature(feature: str | Lookup, column: str) -> str | Lookup:
    if isinstance(feature, Lookup):
        return replace(feature, argument=_expand(feature.argument, column))
    return _expand(feature, column)


def _expand(sql: str, column: str) -> str:
    """Replace the shorthand by column names, so that `A.first = B` becomes `f0_first_l = f0_r`."""
    sql = re.sub(r"\bA(?:\.(\w+))?\b", r"@\1_l", sql)
    sql = re.sub(r"\bB(?:\.(\w+))?\b", r"@\1_r", sql)
    return re.sub(r"@(?=[a-z])", f"{column}_", sql).replace("@", column)
