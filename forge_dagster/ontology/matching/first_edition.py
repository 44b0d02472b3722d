"""The kinds of comparison that have changed since the first edition, as they were then.

A model that was trained with these keeps using them, and so keeps its scores. Nothing here may change.
"""

from itertools import pairwise

from forge_dagster.ontology.matching import normalization
from forge_dagster.ontology.matching.comparison_kinds import ComparisonOptions, MakeTemplate
from forge_dagster.ontology.matching.comparisons import (
    DIFFERENT,
    ELSE,
    OVERLAP,
    SAME,
    ComparisonTemplate,
    Level,
    Part,
    with_different_level,
    words_overlap,
)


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
        Level("shortened", f"{shortened} OR {words_overlap(0.7)}", 0.05, 0.002),
        Level("very similar", "jaro_winkler_similarity(A, B, 0.9) > 0", 0.03, 0.001),
        Level("words shared", words_overlap(0.3), 0.02, 0.005),
        Level("similar", "jaro_winkler_similarity(A, B, 0.8) > 0", 0.02, 0.008),
    ]
    words = "list_distinct(string_split(@, ' '))"
    parts = {"start": Part("left(@, 3)"), "words": Part(words, is_list=True)}
    return ComparisonTemplate(features, with_different_level(*levels), parts, words)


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
        Level("words shared", words_overlap(0.5), 0.03, 0.002),
        Level("same number", "A.house = B.house", 0.02, 0.02),
    )
    parts = {"start": Part("concat(left(@street, 3), @house)"), "street": Part("@street")}
    return ComparisonTemplate(features, levels, parts, words="list_distinct(string_split(@spaced, ' '))")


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
    levels = [Level(SAME, "A = B", 0.4, 4e-6), Level(DIFFERENT, f"NOT ({words_overlap(bounds[0])})", 0.03, 0.9379)]
    for (low, high), (m, u) in zip(pairwise(bounds), m_and_u, strict=True):
        levels.append(Level(f"overlap from {low:.0%}", f"{OVERLAP} < {high}", m, u))
    levels.append(Level(f"overlap from {bounds[-1]:.0%}", ELSE, 0.1, 2e-6))
    return ComparisonTemplate(features, levels, {"words": Part(words, is_list=True)}, words)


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


TEMPLATES: dict[str, MakeTemplate] = {
    "name": compare_name,
    "address": compare_address,
    "text": compare_text,
    "phone": compare_phone,
}
