"""Each kind of comparison that users can name under `compare`, with its default weights.

To add a kind, edit only this file: write a function that returns a `ComparisonTemplate`, and decorate it with
`@comparison_kind("its_name")`. `compare_code` is a short example, and `comparisons` explains the SQL shorthand.
Validation, the JSON schema, blocking, training and the evidence all follow from that.

The names of features, parts and levels are stored, and a change of the SQL does not make a type stale. So a kind that
has been released changes only with a new `EDITION`, and its earlier form is kept, as in `first_edition`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.config.spec import parse_duration
from forge_dagster.ontology.matching import normalization, vocabularies
from forge_dagster.ontology.matching.comparisons import (
    DIFFERENT,
    ELSE,
    SAME,
    ComparisonTemplate,
    Level,
    Lookup,
    Part,
    with_different_level,
    words_overlap,
)

#: The edition of these kinds. A model states the edition that it was trained with.
EDITION = 2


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


@comparison_kind("name")
def compare_name(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare names of people and companies. Two properties of this kind may also have been filled in swapped."""
    features: dict[str, str | Lookup] = {
        "native": normalization.in_other_script("@given"),
        "latin": Lookup("if(@native IS NULL, NULL, @given)", vocabularies.romanize),
        "folded": normalization.fold_words("coalesce(@latin, @given)"),
        "full": normalization.normalize_name("@folded"),
        "": normalization.without_ending("@full", vocabularies.legal_forms()),
        "sorted": "array_to_string(list_sort(string_split(@, ' ')), '')",
        "joined": "replace(@, ' ', '')",
        "first": "split_part(@, ' ', 1)",
        "last": "if(contains(@, ' '), split_part(@, ' ', -1), NULL)",
        "rest": "substr(@, length(@first) + 1)",
        "initials": "regexp_replace(@, '(\\pL)\\pL* ', '\\1 ', 'g')",
        "acronyms": normalization.acronyms("@", "@folded"),
        "packed": "if(length(@first) = 1, NULL, @first || regexp_replace(@rest, ' (.)[^ ]*', '\\1', 'g'))",
        "formal": Lookup("@first", vocabularies.formal_names),
    }
    # Romanisations disagree most about vowels, and about whether the family name comes first.
    one, other = normalization.consonants("A.joined"), normalization.consonants("B.joined")
    same_sounds = f"length({one}) = length({other}) AND length({one}) > 1 AND contains(repeat({one}, 2), {other})"
    shares_formal_name = "list_has_any(string_split(A.formal, ' '), string_split(B.formal, ' '))"
    initials = " OR ".join(
        f"contains({long}.acronyms, ' ' || {short}.joined || ' ') "
        f"OR (ends_with({long}, {short}.rest) AND contains({long}.acronyms, ' ' || {short}.packed || ' '))"
        for long, short in ("AB", "BA")
    )
    first_words_differ = (
        "jaro_winkler_similarity(A.first, B.first) < 0.75 AND NOT contains(A, B.first) AND NOT contains(B, A.first)"
    )
    shortened = "starts_with(A, B) OR starts_with(B, A) OR A.initials = B OR A = B.initials"
    levels = [
        # Names in Chinese characters, for one, can differ although they are romanised alike.
        Level(SAME, "A.full = B.full AND A.native IS NOT DISTINCT FROM B.native", 0.64, 0.002),
        Level(
            "other script",
            f"(A.native IS NULL) <> (B.native IS NULL) AND (A = B OR {same_sounds})",
            0.01,
            0.00005,
            by_chance=1,
        ),
        Level("rearranged", "A <> B AND (A.sorted = B.sorted OR A.joined = B.joined)", 0.02, 0.0001, by_chance=1),
        Level("other legal form", "A = B AND A.full <> B.full", 0.01, 0.00005, by_chance=1),
        Level(
            "one slip", "A = B OR (least(length(A), length(B)) > 2 AND _forge_slip(A, B))", 0.12, 0.0008, by_chance=1
        ),
    ]
    if options.siblings:
        swapped = " OR ".join(f"A = {sibling}_r OR {sibling}_l = B" for sibling in options.siblings)
        levels.append(Level("swapped", swapped, 0.02, 0.0005))
    levels += [
        Level(
            "nickname",
            f"A.formal NOT NULL AND B.formal NOT NULL AND A.rest = B.rest AND {shares_formal_name}",
            0.015,
            0.0002,
        ),
        Level("initials", f"coalesce(A.acronyms, B.acronyms) NOT NULL AND ({initials})", 0.005, 0.00005),
        Level(
            "abbreviated",
            f"left(A.acronyms, 3) = left(B.acronyms, 3) AND {normalization.is_abbreviated('A', 'B')}",
            0.01,
            0.00005,
            by_chance=1,
        ),
        # These are usually relatives, and speak against a match however similar the whole names are.
        Level("other first word", f"A.last = B.last AND {first_words_differ}", 0.001, 0.006),
        Level("shortened", f"{shortened} OR {words_overlap(0.7)}", 0.045, 0.002, by_chance=10),
        Level("very similar", "jaro_winkler_similarity(A, B, 0.9) > 0", 0.03, 0.001, by_chance=10),
        Level("words shared", words_overlap(0.3), 0.02, 0.005),
        Level("similar", "jaro_winkler_similarity(A, B, 0.8) > 0", 0.02, 0.008),
    ]
    words = "list_distinct(string_split(@, ' '))"
    short_forms = "list_filter(string_split(coalesce(@acronyms, @), ' '), lambda each: length(each) BETWEEN 3 AND 5)"
    parts = {
        "start": Part("left(@, 3)"),
        "words": Part(words, is_list=True),
        "acronym": Part(f"list_distinct({short_forms})", is_list=True, is_combined=False),
    }
    return ComparisonTemplate(features, with_different_level(*levels), parts, words, has_telling_words=True)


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
    """Compare street addresses, with their words, their numbers and the flat or unit apart."""
    features = {
        "spaced": normalization.normalize_address(normalization.fold_words(normalization.mark_unit("@given"))),
        "unit": normalization.address_unit("@spaced"),
        "building": normalization.address_without_unit("@spaced"),
        "street": normalization.address_street("@building"),
        "numbers": normalization.address_numbers("@building"),
        # A longer number is a postcode.
        "house": "list_filter(@numbers, lambda number: length(number) < 5)[1]",
        "": "nullif(trim(concat(@street, ' ', array_to_string(@numbers, ' '), ' apt ' || @unit)), '')",
    }
    similar_street = (
        "(jaro_winkler_similarity(A.street, B.street, 0.88) > 0 "
        "OR starts_with(A.street, B.street) OR starts_with(B.street, A.street))"
    )
    numbers_agree = (
        "(A.house IS NULL) = (B.house IS NULL) "
        "AND (list_has_all(A.numbers, B.numbers) OR list_has_all(B.numbers, A.numbers))"
    )
    # In "2/9 Sarn Road" and "9/2 Sarn Road", one of the two numbers is a unit.
    other_order = "A.numbers <> B.numbers AND A.house <> B.house AND list_sort(A.numbers) = list_sort(B.numbers)"
    levels = with_different_level(
        Level(SAME, "A = B", 0.66, 0.0008),
        Level(
            "other unit", f"(A.unit <> B.unit OR {other_order}) AND {similar_street}", 0.001, 0.002, contradicts=True
        ),
        Level("similar street", f"{similar_street} AND {numbers_agree}", 0.14, 0.0003, by_chance=1),
        Level("number missing", f"(A.house IS NULL OR B.house IS NULL) AND {similar_street}", 0.03, 0.0005),
        Level("other number", similar_street, 0.04, 0.015),
        Level("words shared", words_overlap(0.5), 0.03, 0.002),
        Level("same number", "A.house = B.house", 0.02, 0.02),
    )
    parts = {"start": Part("concat(left(@street, 3), @house)"), "street": Part("@street")}
    words = "list_distinct(string_split(@spaced, ' '))"
    return ComparisonTemplate(features, levels, parts, words, has_telling_words=True)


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
    """Compare titles and descriptions by their character n-grams, and separately by the numbers in them."""
    features = {"": normalization.fold_words("@given"), "terms": normalization.text_terms("@given")}
    m_and_u = [(0.04, 0.03), (0.05, 0.01), (0.06, 0.004), (0.07, 0.002), (0.08, 0.001), (0.08, 4e-4), (0.08, 2e-4)]
    m_and_u += [(0.07, 1e-4), (0.05, 4e-5)]
    levels = [Level(SAME, "A = B", 0.39, 4e-6), Level(DIFFERENT, ELSE, 0.03, 0.952)]
    by_chance = {7: 10, 8: 10, 9: 1}
    for step, (m, u) in enumerate(m_and_u, 1):
        levels.append(Level(f"alike from {step}0%", ELSE, m, u, by_chance=by_chance.get(step)))
    parts = {"words": Part("list_distinct(string_split(@terms, ' '))", is_list=True)}
    details = {"numbers": _compare_numbers_in_text()}
    return ComparisonTemplate(
        features, levels, parts, gram_text="@terms", details=details, has_telling_words=True, identifies=False
    )


def _compare_numbers_in_text() -> ComparisonTemplate:
    """Compare model numbers, versions and sizes, which tell apart the variants that share nearly all of their text."""
    is_model = r"regexp_full_match(word, '.{5,}|\pL...|.\pL..|..\pL.')"
    features = {
        "terms": normalization.text_terms("@given"),
        "all": r"list_sort(list_distinct(regexp_extract_all(@terms, '\S*\d\S*')))",
        "": "nullif(array_to_string(@all, ' '), '')",
        "models": f"nullif(list_filter(@all, lambda word: {is_model}), [])",
        "joined": "replace(@terms, ' ', '')",
    }
    # Splink overlooks a column that is named only inside a lambda, so each model number is zipped with the text.
    contained = " OR ".join(
        f"({one}.models NOT NULL AND list_bool_or(list_transform(list_zip({one}.models, "
        f"repeat([{other}.joined], len({one}.models))), lambda two: contains(two[2], two[1]))))"
        for one, other in ("AB", "BA")
    )
    levels = [
        Level("same model number", "list_has_any(A.models, B.models)", 0.38, 0.001),
        Level("part of model number", contained, 0.08, 0.001),
        Level("other model number", "A.models NOT NULL AND B.models NOT NULL", 0.02, 0.3),
        Level("same numbers", "A = B", 0.33, 0.02),
        Level("some numbers missing", "list_has_all(A.all, B.all) OR list_has_all(B.all, A.all)", 0.15, 0.04),
        Level("other numbers", ELSE, 0.04, 0.638),
    ]
    return ComparisonTemplate(features, levels, identifies=False)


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
    features: dict[str, str | Lookup] = {
        "parsed": Lookup(normalization.international_phone("@given"), vocabularies.parse_phone),
        "country": "split_part(@parsed, ' ', 1)",
        "digits": f"coalesce(ltrim(split_part(@parsed, ' ', 2), '0'), {normalization.phone_digits('@given')})",
        "": "nullif(right(@digits, 8), '')",
    }
    same_prefix = "(ends_with(A.digits, B.digits) OR ends_with(B.digits, A.digits))"
    levels = with_different_level(
        Level(SAME, f"A = B AND {same_prefix} AND (A.country = B.country) IS NOT FALSE", 0.72, 0.00005),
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
    return ComparisonTemplate(
        features, with_different_level(Level(SAME, "A = B", 0.75, 0.02), *close), identifies=False
    )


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
    return ComparisonTemplate(
        features, levels, {"cell": Part(f"list_distinct([{cells}])", is_list=True)}, identifies=False
    )


@comparison_kind("exact")
def compare_exact(options: ComparisonOptions) -> ComparisonTemplate:
    """Compare for equality alone, ignoring case and outer spaces."""
    levels = with_different_level(Level(SAME, "A = B", 0.9, 0.05))
    return ComparisonTemplate({"": "nullif(lower(trim(@given)), '')"}, levels, identifies=False)
