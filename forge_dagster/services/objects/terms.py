"""Decides whether a text contains what a person typed.

Both are folded as matching folds them, so Müller, Mueller and MULLER find each other. Folding a million values takes
seconds, so a regular expression first rules out most of them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.normalization import fold_words
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.sql.engine import Engine

MAX_TERMS = 20
MAX_LENGTH = 500
_DOTTED_DATE = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})")
#: A folded term that may occur in a number, a time or a truth value.
_NOT_A_WORD = re.compile(r"[\d ]*|true|false")
#: What folding may drop between two letters, as in Mueller and O'Neil.
_DROPPED = "[e'`]*"


@dataclass(frozen=True)
class Term:
    """One word of a search. It may fold to several, as "2024-03-31" does, which then have to stand together."""

    #: As it was typed. A date such as 31.03.2024 is also spelt as FORGE writes it.
    spellings: tuple[str, ...]
    #: None if it is nothing but punctuation.
    folded: str | None

    @classmethod
    def of(cls, engine: Engine, typed: str) -> "Term":
        if len(typed) > MAX_LENGTH:
            raise InvalidError(f"A search has at most {MAX_LENGTH} characters.", code=ErrorCode.LIMIT_EXCEEDED)
        spellings = [typed]
        if date := _DOTTED_DATE.fullmatch(typed):
            day, month, year = date.groups()
            spellings.append(f"{year}-{month:0>2}-{day:0>2}")
        return cls(tuple(spellings), engine.value(f"SELECT {fold_words(literal(typed))}"))

    @property
    def is_one_word(self) -> bool:
        return " " not in (self.folded or "")

    def occurs_sql(self, text: str) -> str:
        """Return the condition that a text contains the term."""
        if self.folded is None:
            return self._occurs_as_typed_sql(text)
        return (
            f"CASE WHEN {self._occurs_as_typed_sql(text)} THEN true "
            f"WHEN {self.may_occur_sql(text)} THEN contains({fold_words(text)}, {literal(self.folded)}) END"
        )

    def may_occur_sql(self, text: str) -> str:
        """Return a cheap condition that holds for every text of which some part contains the term.

        Letters that are still not ASCII without their accents, such as ß, fold in other ways. Those texts all pass.
        """
        if self.folded is None:
            return self._occurs_as_typed_sql(text)
        longest_word = max(self.folded.split(), key=len)
        pattern = rf"{_DROPPED.join(longest_word)}|[^\x00-\x7f]"
        return f"regexp_matches(strip_accents(lower({text})), {literal(pattern)})"

    def _occurs_as_typed_sql(self, text: str) -> str:
        return f"({' OR '.join(f'contains(lower({text}), lower({literal(each)}))' for each in self.spellings)})"


def searched_properties(properties: Sequence[PropertyDef], terms: Sequence[Term]) -> list[PropertyDef]:
    """Return the properties in which any term could occur. Turning numbers and times into text is the costly part."""
    wants_all = any(_NOT_A_WORD.fullmatch(term.folded or "") for term in terms)
    return [prop for prop in properties if wants_all or prop.element.type == TEXT]


def parse_terms(engine: Engine, text: str) -> list[Term]:
    """Return the words of a search, which spaces, commas and semicolons separate."""
    words = list(dict.fromkeys(re.findall(r"[^\s,;]+", text))) or text.split()
    if len(words) > MAX_TERMS:
        raise InvalidError(f"A search has at most {MAX_TERMS} words.", code=ErrorCode.LIMIT_EXCEEDED)
    terms = [Term.of(engine, word) for word in words]
    return [term for term in terms if term.folded] or terms


def joined_sql(texts: Sequence[str]) -> str:
    """Return SQL for several texts as one, for `Term.may_occur_sql`."""
    return f"concat_ws(' ', {', '.join(texts) or 'NULL'})"


def rows_with_terms_sql(rows: str, texts: Sequence[str], terms: Sequence[Term]) -> str:
    """Return the rows in which each term occurs in one of the `texts`, which are SQL over a row."""
    if not terms:
        return rows
    may_occur = " AND ".join(term.may_occur_sql("_forge_text") for term in terms)
    # A word without spaces cannot reach from one text into the next, so it needs only one test.
    occurs = " AND ".join(
        term.occurs_sql("_forge_text")
        if term.is_one_word
        else f"({' OR '.join(map(term.occurs_sql, texts)) or 'false'})"
        for term in terms
    )
    with_text = f"SELECT *, {joined_sql(texts)} AS _forge_text FROM ({rows})"
    return f"SELECT * EXCLUDE (_forge_text) FROM ({with_text}) WHERE CASE WHEN {may_occur} THEN {occurs} END"
