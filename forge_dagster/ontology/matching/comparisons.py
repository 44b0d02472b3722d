"""Each kind of comparison: what it computes for a record, and the levels at which two records can agree."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from forge_dagster.ontology.matching import normalization
from forge_dagster.ontology.matching.spec import Comparison

#: A token is a word's hash, with the square of its rarity in the low bits.
RARITY_BITS = 12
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
SAME, DIFFERENT = "same", "different"


@dataclass(frozen=True)
class Level:
    """A level, with its default `m` and `u`. Of a field's grades, the first whose condition holds applies."""

    name: str
    condition: str
    m: float
    u: float


@dataclass(frozen=True)
class ComparedField:
    """A compared property. `column` holds its normal form, and each of `features` may use those before it.

    `parts` are looser forms of it for blocks, and `words` is a list that is weighed by rarity into `tokens`.
    """

    name: str
    column: str
    features: Mapping[str, str]
    levels: Sequence[Level] = ()
    parts: Mapping[str, str] = field(default_factory=dict)
    words: str | None = None

    @property
    def is_missing_sql(self) -> str:
        return " OR ".join(f"{self.column}_{side} IS NULL OR {self.column}_void_{side}" for side in "lr")

    def uses(self, feature: str) -> bool:
        """Whether a feature is more than a step on the way to another."""
        needs = [*(grade.condition for grade in self.levels), *self.parts.values(), self.words or ""]
        return feature in (self.column, f"{self.column}_void") or any(feature in sql for sql in needs)


def scored_fields(fields: Sequence[ComparedField]) -> list[ComparedField]:
    """Those that are scored, and not only blocked on."""
    return [field for field in fields if field.levels]


def compile_comparison(name: str, comparison: Comparison, column: str, siblings: Sequence[str] = ()) -> ComparedField:
    """The given text is in the column `{column}_given`. `siblings` are the columns of other names."""
    kind = _KINDS[comparison.kind](comparison, siblings)

    def own(sql: str) -> str:
        """In a condition, A.x and B.x are the two records' feature x. Elsewhere it is @x."""
        sql = re.sub(r"\b([AB])(?:\.(\w+))?\b", lambda m: f"@{m[2] or ''}_{'l' if m[1] == 'A' else 'r'}", sql)
        return re.sub(r"@(?=([a-z])?)", lambda m: column + "_" * bool(m[1]), sql)

    return ComparedField(
        name,
        column,
        {
            own(f"@{alias}"): own(sql)
            for alias, sql in {**kind.features, "void": normalization.is_placeholder_sql("@given")}.items()
        },
        [Level(grade.name, own(grade.condition), grade.m, grade.u) for grade in kind.levels],
        {part: own(sql) for part, sql in kind.parts.items()},
        kind.words and own(kind.words),
    )


def _kind(
    features: Mapping[str, str],
    grades: Sequence[Level],
    parts: Mapping[str, str] | None = None,
    words: str | None = None,
) -> ComparedField:
    """What the grades leave of m and u goes to the records that differ."""
    rest = Level(DIFFERENT, "ELSE", *(round(1 - sum(getattr(grade, p) for grade in grades), 6) for p in "mu"))
    return ComparedField("", "", features, [*grades, rest], parts or {}, words)


_OVERLAP = "_forge_overlap(A.tokens, B.tokens, A.mass, B.mass)"
_SHARES = f"list_has_any(A.tokens, B.tokens) AND {_OVERLAP} >= "
_SPLIT = "list_distinct(string_split(@, ' '))"


def _name(_: Comparison, siblings: Sequence[str]) -> ComparedField:
    features = {
        "folded": normalization.fold_words("@given"),
        "": normalization.normalize_name("@folded"),
        "sorted": "array_to_string(list_sort(string_split(@, ' ')), '')",
        "first": "split_part(@, ' ', 1)",
        "last": "if(contains(@, ' '), split_part(@, ' ', -1), NULL)",
        "initials": "regexp_replace(@, '(\\pL)\\pL* ', '\\1 ', 'g')",
    }
    unrelated = (
        "jaro_winkler_similarity(A.first, B.first) < 0.75 AND NOT contains(A, B.first) AND NOT contains(B, A.first)"
    )
    swapped = " OR ".join(f"@_l = {other}_r OR {other}_l = @_r" for other in siblings)
    shortened = "starts_with(A, B) OR starts_with(B, A) OR A.initials = B OR A = B.initials"
    grades = [
        Level(SAME, "A = B", 0.68, 0.002),
        Level("rearranged", "A.sorted = B.sorted OR replace(A, ' ', '') = replace(B, ' ', '')", 0.02, 0.0001),
        Level("one slip", "least(length(A), length(B)) > 2 AND _forge_slip(A, B)", 0.12, 0.0008),
        *([Level("swapped", swapped, 0.02, 0.0005)] if siblings else []),
        Level("other first word", f"A.last = B.last AND {unrelated}", 0.001, 0.006),
        Level("shortened", f"{shortened} OR {_SHARES}0.7", 0.05, 0.002),
        Level("very similar", "jaro_winkler_similarity(A, B, 0.9) > 0", 0.03, 0.001),
        Level("words shared", f"{_SHARES}0.3", 0.02, 0.005),
        Level("similar", "jaro_winkler_similarity(A, B, 0.8) > 0", 0.02, 0.008),
    ]
    return _kind(features, grades, {"start": "left(@, 3)", "words": _SPLIT}, _SPLIT)


def _code(*_: object) -> ComparedField:
    grades = [
        Level(SAME, "A = B", 0.82, 0.002),
        Level("one slip", "_forge_slip(A, B)", 0.09, 0.005),
        Level("two edits", "levenshtein(A, B) <= 2", 0.03, 0.04),
        Level("same start", "left(A, (length(A) + 1) // 2) = left(B, (length(A) + 1) // 2)", 0.01, 0.02),
    ]
    halves = "['<' || left(@, (length(@) + 1) // 2), '>' || right(@, length(@) // 2)]"
    return _kind({"": normalization.letters_and_digits("@given")}, grades, {"halves": halves})


def _address(*_: object) -> ComparedField:
    features = {
        "spaced": normalization.normalize_address(normalization.fold_words("@given")),
        "street": normalization.address_street("@spaced"),
        "numbers": normalization.address_numbers("@spaced"),
        "house": "list_filter(@numbers, lambda number: length(number) < 5)[1]",
        "": "nullif(trim(concat(@street, ' ', array_to_string(@numbers, ' '))), '')",
    }
    close = "(jaro_winkler_similarity(A.street, B.street, 0.88) > 0 OR starts_with(A.street, B.street) "
    close += "OR starts_with(B.street, A.street))"
    numbered = "(A.house IS NULL) = (B.house IS NULL) AND "
    numbered += "(list_has_all(A.numbers, B.numbers) OR list_has_all(B.numbers, A.numbers))"
    grades = [
        Level(SAME, "A = B", 0.66, 0.0008),
        Level("similar street", f"{close} AND {numbered}", 0.14, 0.0003),
        Level("number missing", f"(A.house IS NULL OR B.house IS NULL) AND {close}", 0.03, 0.0005),
        Level("other number", close, 0.04, 0.015),
        Level("words shared", f"{_SHARES}0.5", 0.03, 0.002),
        Level("same number", "A.house = B.house", 0.02, 0.02),
    ]
    words = "list_distinct(string_split(@spaced, ' '))"
    return _kind(features, grades, {"start": "concat(left(@street, 3), @house)", "street": "@street"}, words)


def _date(comparison: Comparison, _: Sequence[str]) -> ComparedField:
    features = {
        "": normalization.date_digits("@given"),
        "day": "if(length(@) = 8, try_strptime(@, '%Y%m%d'), NULL)",
        "turned": "if(length(@) = 8, @[:4] || @[7:] || @[5:6], NULL)",
    }
    seconds = comparison.tolerance_value
    near = (
        [Level("within tolerance", f"abs(epoch(A.day) - epoch(B.day)) <= {seconds}", 0.04, 0.0005)] if seconds else []
    )
    parts = "(left(A, 4) = left(B, 4))::INTEGER + (substr(A, 5, 2) = substr(B, 5, 2))::INTEGER"
    grades = [
        Level(SAME, "A = B", 0.8, 0.0002),
        *near,
        Level("day and month swapped", "A.turned = B", 0.02, 0.0001),
        Level("one slip", "_forge_slip(A, B)", 0.08, 0.002),
        Level("one part differs", f"{parts} + (substr(A, 7) = substr(B, 7))::INTEGER = 2", 0.02, 0.005),
        Level("two edits", "levenshtein(A, B) <= 2", 0.01, 0.02),
    ]
    loose = {"year": "left(@, 4)", "day": "if(length(@) = 8, least(@[5:], @turned[5:]), NULL)"}
    return _kind(features, grades, loose)


def _text(*_: object) -> ComparedField:
    """Most pairs share next to nothing, so that is asked first. Words also count written together, as KX-500 is."""
    features = {"": normalization.fold_words("@given"), "split": "string_split(@, ' ')"}
    glued = "[@split[i] || @split[i + 1] FOR i IN range(1, len(@split))]"
    coded = f"list_filter({glued}, lambda word: length(word) < 14 AND regexp_matches(word, '\\d'))"
    bounds = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9]
    shares = [(0.02, 0.03), (0.03, 0.015), (0.04, 0.008), (0.06, 0.005), (0.08, 0.003), (0.12, 0.001), (0.12, 1e-4)]
    grades = [
        Level(SAME, "A = B", 0.4, 4e-6),
        Level(DIFFERENT, f"NOT ({_SHARES}{bounds[0]})", 0.03, 0.9379),
        *(
            Level(f"overlap from {low:.0%}", f"{_OVERLAP} < {high}", *share)
            for (low, high), share in zip(pairwise(bounds), shares, strict=True)
        ),
        Level(f"overlap from {bounds[-1]:.0%}", "ELSE", 0.1, 2e-6),
    ]
    words = f"list_distinct(list_concat(@split, {coded}))"
    return ComparedField("", "", features, grades, {"words": words}, words)


def _email(*_: object) -> ComparedField:
    at = "chr(64)"
    features = {
        "": "nullif(regexp_replace(lower(trim(@given)), '\\+[^\\x40]*', ''), '')",
        "user": f"replace(split_part(@, {at}, 1), '.', '')",
        "domain": f"nullif(split_part(@, {at}, 2), '')",
    }
    roles = "info|mail|kontakt|contact|office|sales|service|admin|post|hello"
    features["user"] = f"if(regexp_full_match({features['user']}, '{roles}'), NULL, {features['user']})"
    grades = [
        Level(SAME, "A = B", 0.7, 0.00002),
        Level("one slip", "_forge_slip(A, B)", 0.05, 0.0005),
        Level("same user", "A.user = B.user", 0.07, 0.0005),
        Level("similar user", "jaro_winkler_similarity(A.user, B.user, 0.9) > 0", 0.03, 0.005),
        Level("same domain", "A.domain = B.domain", 0.05, 0.1),
    ]
    return _kind(features, grades, {"user": "@user", "domain": "@domain"})


def _phone(*_: object) -> ComparedField:
    grades = [
        Level(SAME, "A = B AND (ends_with(A.digits, B.digits) OR ends_with(B.digits, A.digits))", 0.72, 0.00005),
        Level("other prefix", "right(A, 7) = right(B, 7)", 0.04, 0.00005),
        Level("one slip", "_forge_slip(A, B)", 0.05, 0.0005),
        Level("same start", "left(A, 4) = left(B, 4)", 0.03, 0.01),
    ]
    return _kind(
        {"digits": normalization.phone_digits("@given"), "": "right(@digits, 8)"}, grades, {"end": "right(@, 6)"}
    )


def _number(comparison: Comparison, _: Sequence[str]) -> ComparedField:
    features = {"any": normalization.parse_number("@given"), "value": "if(isfinite(@any), @any, NULL)"}

    def within(share: float) -> str:
        return f"abs(A.value - B.value) <= {share} * greatest(abs(A.value), abs(B.value))"

    steps = [Level("within 5%", within(0.05), 0.1, 0.04), Level("within 25%", within(0.25), 0.08, 0.15)]
    if (allowance := comparison.tolerance_value) is not None:
        is_share = (comparison.tolerance or "").endswith("%")
        near = within(allowance / 100) if is_share else f"abs(A.value - B.value) <= {allowance} + 1e-9"
        steps = [Level("within tolerance", near, 0.18, 0.03)]
    return _kind({**features, "": "@value::TEXT"}, [Level(SAME, "A = B", 0.75, 0.02), *steps])


def _location(comparison: Comparison, _: Sequence[str]) -> ComparedField:
    """A geometry counts by its first point. Other text is a latitude and then a longitude."""
    features = {
        "numbers": "regexp_extract_all(@given, '-?\\d+\\.?\\d*(?:e-?\\d+)?')::DOUBLE[]",
        "order": "regexp_matches(@given, '[a-z] ?\\(|coordinates', 'i')::INTEGER",
        "lon": "if(abs(@numbers[2 - @order]) <= 360, @numbers[2 - @order], NULL)",
        "lat": "if(abs(@numbers[1 + @order]) <= 90, @numbers[1 + @order], NULL)",
        "": "round(@lon, 5) || ' ' || round(@lat, 5)",
    }
    metres, near = "_forge_metres(A.lon, A.lat, B.lon, B.lat)", comparison.tolerance_value or 100
    grades = [
        Level(SAME, "A = B", 0.4, 0.0002),
        Level("within tolerance", f"{metres} <= {near}", 0.45, 0.0005),
        Level("nearby", f"{metres} <= {near * 10}", 0.08, 0.01),
        Level("same area", f"{metres} <= {near * 100}", 0.04, 0.1),
    ]
    cell = max(near, 100) * 4 / 111_000
    corners = (f"floor(@lon / {cell} + {x}) || ' ' || floor(@lat / {cell} + {y})" for x in (0, 0.5) for y in (0, 0.5))
    return _kind(features, grades, {"cell": f"list_distinct([{', '.join(corners)}])"})


def _exact(*_: object) -> ComparedField:
    return _kind({"": "nullif(lower(trim(@given)), '')"}, [Level(SAME, "A = B", 0.9, 0.05)])


_KINDS: dict[str, Callable[[Comparison, Sequence[str]], ComparedField]] = {
    "name": _name,
    "code": _code,
    "address": _address,
    "date": _date,
    "text": _text,
    "email": _email,
    "phone": _phone,
    "number": _number,
    "location": _location,
    "exact": _exact,
}
#: The parts that are lists, each of whose entries makes a block.
LISTED_PARTS = ("words", "halves", "cell")
