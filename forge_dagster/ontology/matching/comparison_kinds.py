"""Each kind of comparison that users can name under `compare`, with its default weights.

To add a kind, edit only this file: write a function that returns a `ComparisonTemplate`, and decorate it with
`@comparison_kind("its_name")`. `compare_code` is a short example, and `comparisons` explains the SQL shorthand.
Validation, the JSON schema, blocking, training and the evidence all follow from that.

The names of features, parts and levels are stored, and a change of the SQL does not make a type stale. So the kinds
that have been released must stay as they are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from forge_dagster.config.spec import parse_duration
from forge_dagster.ontology.matching import normalization
from forge_dagster.ontology.matching.comparisons import (
    DIFFERENT,
    ELSE,
    SAME,
    ComparisonTemplate,
    Level,
    Part,
    with_different_level,
)


@dataclass(frozen=True)
class Tolerance:
    """How far apart two values may be and still count as close."""

    #: In seconds, in metres, in a number's own unit, or in percent.
    amount: float
    is_percent: bool = False


@dataclass(frozen=True)
class ComparisonOptions:
    """What a kind may take into account for one property."""

    tolerance: Tolerance | None = None
    #: The columns of the type's other properties that are compared by the same kind.
    siblings: Sequence[str] = ()


MakeTemplate = Callable[[ComparisonOptions], ComparisonTemplate]
#: Reads a tolerance as users write it. It raises a ValueError whose text tells them what to write instead.
ParseTolerance = Callable[[str], Tolerance]


@dataclass(frozen=True)
class ComparisonKind:
    make_template: MakeTemplate
    #: None if the kind takes no tolerance.
    parse_tolerance: ParseTolerance | None


#: Every kind, by its name in YAML.
KINDS: dict[str, ComparisonKind] = {}


def comparison_kind(name: str, tolerance: ParseTolerance | None = None) -> Callable[[MakeTemplate], MakeTemplate]:
    """Register a function as the kind of comparison with this name."""

    def register(make_template: MakeTemplate) -> MakeTemplate:
        KINDS[name] = ComparisonKind(make_template, tolerance)
        return make_template

    return register


def _parse_amount(text: str, units: Mapping[str, int], kind: str, example: str) -> float:
    """Return the number in text such as "2km", multiplied by the factor of its unit."""
    for unit, factor in units.items():
        number = text.removesuffix(unit).strip()
        if text.endswith(unit) and number.isascii() and number.replace(".", "", 1).isdigit():
            return float(number) * factor
    raise ValueError(f'"{text}" is no tolerance for a {kind}. Write it as in {example}.')


#: The similarity of the two records' words, from 0 to 1. Rare words count for more.
_OVERLAP = "_forge_overlap(A.tokens, B.tokens, A.mass, B.mass)"


def _words_overlap(at_least: float) -> str:
    """Return the condition that the overlap reaches a threshold. A cheaper test rules out most pairs first."""
    return f"list_has_any(A.tokens, B.tokens) AND {_OVERLAP} >= {at_least}"


@comparison_kind("name")
def compare_name(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare names of people and companies. Two properties of this kind may also have been filled in swapped."""
    features = {
        "folded": normalization.fold_words("@given"),
        "": normalization.normalize_name("@folded"),
        "sorted": "array_to_string(list_sort(string_split(@, ' ')), '')",
        "first": "split_part(@, ' ', 1)",
        "last": "if(contains(@, ' '), split_part(@, ' ', -1), NULL)",
        "initials": "regexp_replace(@, '(\\pL)\\pL* ', '\\1 ', 'g')",
    }
    first_words_differ = (
        "jaro_winkler_similarity(A.first, B.first) < 0.75 AND NOT contains(A, B.first) AND NOT contains(B, A.first)"
    )
    shortened = "starts_with(A, B) OR starts_with(B, A) OR A.initials = B OR A = B.initials"
    levels = [
        Level(SAME, "A = B", 0.68, 0.002),
        Level("rearranged", "A.sorted = B.sorted OR replace(A, ' ', '') = replace(B, ' ', '')", 0.02, 0.0001),
        Level("one slip", "least(length(A), length(B)) > 2 AND _forge_slip(A, B)", 0.12, 0.0008),
    ]
    if options.siblings:
        swapped = " OR ".join(f"A = {sibling}_r OR {sibling}_l = B" for sibling in options.siblings)
        levels.append(Level("swapped", swapped, 0.02, 0.0005))
    levels += [
        # These are usually relatives, and speak against a match however similar the whole names are.
        Level("other first word", f"A.last = B.last AND {first_words_differ}", 0.001, 0.006),
        Level("shortened", f"{shortened} OR {_words_overlap(0.7)}", 0.05, 0.002),
        Level("very similar", "jaro_winkler_similarity(A, B, 0.9) > 0", 0.03, 0.001),
        Level("words shared", _words_overlap(0.3), 0.02, 0.005),
        Level("similar", "jaro_winkler_similarity(A, B, 0.8) > 0", 0.02, 0.008),
    ]
    words = "list_distinct(string_split(@, ' '))"
    parts = {"start": Part("left(@, 3)"), "words": Part(words, is_list=True)}
    return ComparisonTemplate(features, with_different_level(*levels), parts, words)


@comparison_kind("code")
def compare_code(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare postcodes, part numbers and the like, ignoring case and punctuation."""
    levels = with_different_level(
        Level(SAME, "A = B", 0.82, 0.002),
        Level("one slip", "_forge_slip(A, B)", 0.09, 0.005),
        Level("two edits", "levenshtein(A, B) <= 2", 0.03, 0.04),
        Level("same start", "left(A, (length(A) + 1) // 2) = left(B, (length(A) + 1) // 2)", 0.01, 0.02),
    )
    # One wrong character leaves one of the two halves intact.
    halves = Part("['<' || left(@, (length(@) + 1) // 2), '>' || right(@, length(@) // 2)]", is_list=True)
    return ComparisonTemplate({"": normalization.letters_and_digits("@given")}, levels, {"halves": halves})


@comparison_kind("address")
def compare_address(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare street addresses, with their words and their numbers apart."""
    features = {
        "spaced": normalization.normalize_address(normalization.fold_words("@given")),
        "street": normalization.address_street("@spaced"),
        "numbers": normalization.address_numbers("@spaced"),
        # A longer number is a postcode.
        "house": "list_filter(@numbers, lambda number: length(number) < 5)[1]",
        "": "nullif(trim(concat(@street, ' ', array_to_string(@numbers, ' '))), '')",
    }
    similar_street = (
        "(jaro_winkler_similarity(A.street, B.street, 0.88) > 0 "
        "OR starts_with(A.street, B.street) OR starts_with(B.street, A.street))"
    )
    numbers_agree = (
        "(A.house IS NULL) = (B.house IS NULL) "
        "AND (list_has_all(A.numbers, B.numbers) OR list_has_all(B.numbers, A.numbers))"
    )
    levels = with_different_level(
        Level(SAME, "A = B", 0.66, 0.0008),
        Level("similar street", f"{similar_street} AND {numbers_agree}", 0.14, 0.0003),
        Level("number missing", f"(A.house IS NULL OR B.house IS NULL) AND {similar_street}", 0.03, 0.0005),
        Level("other number", similar_street, 0.04, 0.015),
        Level("words shared", _words_overlap(0.5), 0.03, 0.002),
        Level("same number", "A.house = B.house", 0.02, 0.02),
    )
    parts = {"start": Part("concat(left(@street, 3), @house)"), "street": Part("@street")}
    return ComparisonTemplate(features, levels, parts, words="list_distinct(string_split(@spaced, ' '))")


def _parse_date_tolerance(text: str) -> Tolerance:
    return Tolerance(parse_duration(text).total_seconds())


@comparison_kind("date", tolerance=_parse_date_tolerance)
def compare_date(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare dates as digits such as 19991231, so that a typing error which gives no valid date is recognised too."""
    features = {
        "": normalization.date_digits("@given"),
        "day": "if(length(@) = 8, try_strptime(@, '%Y%m%d'), NULL)",
        # With the day and the month swapped.
        "turned": "if(length(@) = 8, @[:4] || @[7:] || @[5:6], NULL)",
    }
    levels = [Level(SAME, "A = B", 0.8, 0.0002)]
    if options.tolerance and (seconds := options.tolerance.amount):
        levels.append(Level("within tolerance", f"abs(epoch(A.day) - epoch(B.day)) <= {seconds}", 0.04, 0.0005))
    equal_parts = (
        "(left(A, 4) = left(B, 4))::INTEGER + (substr(A, 5, 2) = substr(B, 5, 2))::INTEGER "
        "+ (substr(A, 7) = substr(B, 7))::INTEGER"
    )
    levels += [
        Level("day and month swapped", "A.turned = B", 0.02, 0.0001),
        Level("one slip", "_forge_slip(A, B)", 0.08, 0.002),
        Level("one part differs", f"{equal_parts} = 2", 0.02, 0.005),
        Level("two edits", "levenshtein(A, B) <= 2", 0.01, 0.02),
    ]
    parts = {"year": Part("left(@, 4)"), "day": Part("if(length(@) = 8, least(@[5:], @turned[5:]), NULL)")}
    return ComparisonTemplate(features, with_different_level(*levels), parts)


@comparison_kind("text")
def compare_text(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare titles and descriptions by the overlap of their words."""
    features = {"": normalization.fold_words("@given"), "split": "string_split(@, ' ')"}
    # Two short neighbours with a digit also count as one word, so that KX-500 shares a word with KX500.
    neighbours = "[@split[i] || @split[i + 1] FOR i IN range(1, len(@split))]"
    codes = f"list_filter({neighbours}, lambda word: length(word) < 14 AND regexp_matches(word, '\\d'))"
    words = f"list_distinct(list_concat(@split, {codes}))"

    bounds = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9]
    m_and_u = [(0.02, 0.03), (0.03, 0.015), (0.04, 0.008), (0.06, 0.005), (0.08, 0.003), (0.12, 0.001), (0.12, 1e-4)]
    # Most pairs share next to nothing, so it is fastest to test for that early.
    levels = [Level(SAME, "A = B", 0.4, 4e-6), Level(DIFFERENT, f"NOT ({_words_overlap(bounds[0])})", 0.03, 0.9379)]
    for (low, high), (m, u) in zip(pairwise(bounds), m_and_u, strict=True):
        levels.append(Level(f"overlap from {low:.0%}", f"{_OVERLAP} < {high}", m, u))
    levels.append(Level(f"overlap from {bounds[-1]:.0%}", ELSE, 0.1, 2e-6))
    return ComparisonTemplate(features, levels, {"words": Part(words, is_list=True)}, words)


@comparison_kind("email")
def compare_email(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare email addresses. A user name such as info says nothing about whose address it is."""
    # An @ would be read as shorthand, so it is written as chr(64) and as \x40.
    user = "replace(split_part(@, chr(64), 1), '.', '')"
    shared_mailboxes = "info|mail|kontakt|contact|office|sales|service|admin|post|hello"
    features = {
        "": "nullif(regexp_replace(lower(trim(@given)), '\\+[^\\x40]*', ''), '')",
        "user": f"if(regexp_full_match({user}, '{shared_mailboxes}'), NULL, {user})",
        "domain": "nullif(split_part(@, chr(64), 2), '')",
    }
    levels = with_different_level(
        Level(SAME, "A = B", 0.7, 0.00002),
        Level("one slip", "_forge_slip(A, B)", 0.05, 0.0005),
        Level("same user", "A.user = B.user", 0.07, 0.0005),
        Level("similar user", "jaro_winkler_similarity(A.user, B.user, 0.9) > 0", 0.03, 0.005),
        Level("same domain", "A.domain = B.domain", 0.05, 0.1),
    )
    return ComparisonTemplate(features, levels, {"user": Part("@user"), "domain": Part("@domain")})


@comparison_kind("phone")
def compare_phone(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare phone numbers by their last eight digits, since a country or area code may be missing."""
    features = {"digits": normalization.phone_digits("@given"), "": "right(@digits, 8)"}
    levels = with_different_level(
        Level(SAME, "A = B AND (ends_with(A.digits, B.digits) OR ends_with(B.digits, A.digits))", 0.72, 0.00005),
        Level("other prefix", "right(A, 7) = right(B, 7)", 0.04, 0.00005),
        Level("one slip", "_forge_slip(A, B)", 0.05, 0.0005),
        Level("same start", "left(A, 4) = left(B, 4)", 0.03, 0.01),
    )
    return ComparisonTemplate(features, levels, {"end": Part("right(@, 6)")})


def _parse_number_tolerance(text: str) -> Tolerance:
    return Tolerance(_parse_amount(text, {"%": 1, "": 1}, "number", "5% or 0.5"), is_percent=text.endswith("%"))


@comparison_kind("number", tolerance=_parse_number_tolerance)
def compare_number(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare amounts, which may be written with a currency sign and with grouped digits."""
    features = {
        "any": normalization.parse_number("@given"),
        "value": "if(isfinite(@any), @any, NULL)",
        "": "@value::TEXT",
    }

    def within(fraction: float) -> str:
        return f"abs(A.value - B.value) <= {fraction} * greatest(abs(A.value), abs(B.value))"

    tolerance = options.tolerance
    if tolerance is None:
        close = [Level("within 5%", within(0.05), 0.1, 0.04), Level("within 25%", within(0.25), 0.08, 0.15)]
    elif tolerance.is_percent:
        close = [Level("within tolerance", within(tolerance.amount / 100), 0.18, 0.03)]
    else:
        close = [Level("within tolerance", f"abs(A.value - B.value) <= {tolerance.amount} + 1e-9", 0.18, 0.03)]
    return ComparisonTemplate(features, with_different_level(Level(SAME, "A = B", 0.75, 0.02), *close))


def _parse_location_tolerance(text: str) -> Tolerance:
    return Tolerance(_parse_amount(text, {"km": 1000, "m": 1}, "location", "200m or 2km"))


@comparison_kind("location", tolerance=_parse_location_tolerance)
def compare_location(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare places by distance. A geometry counts by its first point. Other text is "latitude, longitude"."""
    features = {
        "numbers": "regexp_extract_all(@given, '-?\\d+\\.?\\d*(?:e-?\\d+)?')::DOUBLE[]",
        # 1 for WKT and GeoJSON, in which the longitude comes first.
        "order": "regexp_matches(@given, '[a-z] ?\\(|coordinates', 'i')::INTEGER",
        "lon": "if(abs(@numbers[2 - @order]) <= 360, @numbers[2 - @order], NULL)",
        "lat": "if(abs(@numbers[1 + @order]) <= 90, @numbers[1 + @order], NULL)",
        "": "round(@lon, 5) || ' ' || round(@lat, 5)",
    }
    metres = (options.tolerance and options.tolerance.amount) or 100
    distance = "_forge_metres(A.lon, A.lat, B.lon, B.lat)"
    levels = with_different_level(
        Level(SAME, "A = B", 0.4, 0.0002),
        Level("within tolerance", f"{distance} <= {metres}", 0.45, 0.0005),
        Level("nearby", f"{distance} <= {metres * 10}", 0.08, 0.01),
        Level("same area", f"{distance} <= {metres * 100}", 0.04, 0.1),
    )
    # A point also joins the neighbouring cells that it is closest to, so that a border does not part close points.
    cell_degrees = max(metres, 100) * 4 / 111_000
    cells = ", ".join(
        f"floor(@lon / {cell_degrees} + {x}) || ' ' || floor(@lat / {cell_degrees} + {y})"
        for x in (0, 0.5)
        for y in (0, 0.5)
    )
    return ComparisonTemplate(features, levels, {"cell": Part(f"list_distinct([{cells}])", is_list=True)})


@comparison_kind("exact")
def compare_exact(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare for equality alone, ignoring case and outer spaces."""
    levels = with_different_level(Level(SAME, "A = B", 0.9, 0.05))
    return ComparisonTemplate({"": "nullif(lower(trim(@given)), '')"}, levels)
