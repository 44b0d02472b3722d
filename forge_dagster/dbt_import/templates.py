"""Works out what a node's Jinja did, by comparing its template with the SQL that dbt compiled from it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from forge_dagster.core.wording import format_list
from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.dbt_import.report import CannotConvertError

_TAG = re.compile(r"(\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\})", re.DOTALL)
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_LOOP = re.compile(r"\{%-?\s*for\s")
_TABLE_VARIABLE = re.compile(r"\s*\{\{-?\s*(?:ref|source)\([^()]*\)\s*-?\}\}\s*")
_VARIABLE = re.compile(r"""\bvar\(\s*['"]([^'"]+)['"]""")
_ONLY_A_VARIABLE = re.compile(r"""\{\{-?\s*var\(\s*['"]([^'"]+)['"]\s*(?:,[^()]*)?\)\s*-?\}\}""")
_IF_INCREMENTAL = re.compile(
    r"\{%-?\s*if\s+is_incremental\(\)\s*-?%\}(?P<then>(?:(?!\{%).)*)"
    r"(?:\{%-?\s*else\s*-?%\}(?P<otherwise>(?:(?!\{[%{]).)*))?\{%-?\s*endif\s*-?%\}",
    re.DOTALL,
)
_LITERAL = r"-?\d+(?:\.\d+)?|(?i:true|false)|'[^'\n]*'"
#: How much of the text on each side of a variable has to match in the compiled SQL.
_CONTEXT = 80
_RECOMPILE = "Run dbt compile --full-refresh, and import again."

#: What Jinja can learn while dbt compiles, each with what is then fixed in the SQL and what to do about it.
_COMPILE_TIME_VALUES = {
    r"\b(?:run_query|statement|load_result)\s*\(": (
        "the result of a query that dbt ran",
        "Compute that in SQL, as with range() for a date spine or PIVOT for a list of values.",
    ),
    r"\b(?:get_columns_in_relation|get_relation|load_relation|list_relations\w*)\s*\(": (
        "the tables or columns that the database had",
        "Add later ones by hand, or use * EXCLUDE (...) and UNION ALL BY NAME.",
    ),
    r"\brun_started_at\b|\bmodules\.(?:datetime|pytz)\b(?s:.*)\.(?:now|utcnow|today)\b": (
        "the time at which dbt compiled it",
        "Write $today in its place.",
    ),
    r"\binvocation_id\b": ("the id of dbt's invocation", "Remove it. The table forge.runs has FORGE's runs."),
    r"\benv_var\s*\(": ("the value of an environment variable", "Make it a parameter, unless it is a secret."),
    r"\btarget\.(?!type\b)\w+": ("what holds for dbt's target", "Check that this was the target of production."),
    r"\bgraph\.\w+": ("what dbt's graph held", "Keep it up to date by hand."),
}


class VariableUse(NamedTuple):
    """A part of the compiled SQL that a variable gave, with its quotes if it is text."""

    name: str
    start: int
    end: int


def own_sql(node: Node) -> str:
    """Return a node's compiled SQL without the ephemeral models that dbt has put before it."""
    if node.compiled_code is None:
        raise CannotConvertError(f"dbt has not compiled it. {_RECOMPILE}")
    if not node.extra_ctes:
        return node.compiled_code
    injected = r"\s*,\s*".join(re.escape(cte["sql"].strip()) for cte in node.extra_ctes)
    match = re.search(rf"(?i:(with\s+(?:recursive\s+)?)){injected}(\s*,)? ?", node.compiled_code)
    if match is None:
        raise CannotConvertError("Its SQL cannot be told from that of its ephemeral models. Make those views in dbt.")
    keyword = f"{match[1].rstrip()} " if match[2] else ""
    return node.compiled_code[: match.start()] + keyword + node.compiled_code[match.end() :]


def full_query(manifest: Manifest, node: Node, sql: str) -> tuple[str, list[str]]:
    """Remove what `is_incremental()` has added, if the table existed when dbt compiled. Also return notes."""
    if node.materialized != "incremental":
        return sql, []
    template = _COMMENT.sub("", node.raw_code)
    is_sure = not any(
        "is_incremental(" in macro.macro_sql
        for macro in manifest.macros_called_by(node)
        if macro.name != "is_incremental"
    )
    blocks = [block for block in _IF_INCREMENTAL.finditer(template) if _TAG.sub("", block["then"]).strip()]
    is_sure &= len(blocks) == template.count("is_incremental(")
    for block in () if manifest.is_full_refresh else blocks:
        before = _pattern(_TAG.split(template[: block.start()])[-1][-_CONTEXT:])
        after = _pattern(_TAG.split(template[block.end() :])[0][:_CONTEXT]) or (
            "" if template[block.end() :].strip() else "$"
        )
        then = ".*?".join(map(_pattern, _TAG.split(block["then"].strip())[::2]))
        matches = list(re.finditer(rf"{before}\s*({then})\s*{after}", sql, re.DOTALL))
        if len(matches) == 1 and (after or not block["then"].rstrip().endswith("}}")):
            start, end = matches[0].span(1)
            sql = sql[:start] + (block["otherwise"] or "").strip() + sql[end:]
        elif matches:
            is_sure = False
    if re.search(rf"{re.escape(node.relation_name)}(?![\w$])", re.sub(r"--.*", "", sql)):
        raise CannotConvertError(f"Its compiled SQL reads its own table. {_RECOMPILE}")
    notes = [
        "It becomes its full query, which FORGE updates incrementally by itself. "
        "Rows that only dbt's table still has are not carried."
    ]
    if node.config.get("incremental_strategy") == "microbatch":
        notes.append(
            f"dbt left out the events before its begin, {node.config.get('begin')}, and the query does not. "
            f"Filter by {node.config.get('event_time')} if there are any."
        )
    if not is_sure and not manifest.is_full_refresh:
        notes.append(f"Its SQL may still hold a filter of is_incremental(). Check it, or: {_RECOMPILE}")
    return sql, notes


def variable_uses(node: Node, sql: str) -> Iterator[VariableUse]:
    """Yield the literals in the compiled SQL that stand where the template has nothing but `{{ var(...) }}`."""
    parts = _TAG.split(node.raw_code)
    for before, tag, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
        if not (variable := _ONLY_A_VARIABLE.fullmatch(tag)):
            continue
        if before.endswith("'") and after.startswith("'"):
            before, after = before[:-1], after[1:]
        if not (before + after).strip():
            continue
        pattern = rf"{_pattern(before[-_CONTEXT:])}\s*({_LITERAL})(?=\s*{_pattern(after[:_CONTEXT])})"
        matches = list(re.finditer(pattern, sql))
        # Only a loop repeats a use, and with the same value. Otherwise the text around it also occurs elsewhere.
        may_repeat = _LOOP.search(node.raw_code) or len(matches) <= _VARIABLE.findall(node.raw_code).count(variable[1])
        if may_repeat and len({match[1] for match in matches}) == 1:
            yield from (VariableUse(variable[1], *match.span(1)) for match in matches)


def frozen_values(manifest: Manifest, node: Node, parameters: list[str]) -> list[str]:
    """Return a note for each kind of value that Jinja computed, and that is now fixed in the SQL.

    `parameters` has a variable's name once for each of its uses that has become a parameter.
    """
    template = re.sub(r"\{\{-?\s*config\(.*?\)\s*-?\}\}", "", node.raw_code, flags=re.DOTALL)
    jinja = {"Its template": _jinja_in(template)}
    for key in node.depends_on.macros:
        if (macro := manifest.macros.get(key)) and macro.name not in ("is_incremental", "get_where_subquery"):
            called = [each for each in (macro, *manifest.macros_called_by(macro)) if each.name != "is_incremental"]
            jinja[f"The macro {macro.name}"] = " ".join(_jinja_in(each.macro_sql) for each in called)
    computed = manifest.computed_variables
    # A variable that names a table has become that table's name, as a ref does.
    used = [
        name
        for name in _VARIABLE.findall(" ".join(jinja.values()))
        if not _TABLE_VARIABLE.fullmatch(computed.get(name, ""))
    ]
    jinja |= {f"The variable {name}": computed[name] for name in used if name in computed}
    notes = []
    for pattern, (what, next_step) in _COMPILE_TIME_VALUES.items():
        if owner := next((owner for owner, text in jinja.items() if re.search(pattern, text)), None):
            notes.append(f"{owner} used {what}, which is now frozen in the SQL. {next_step}")
    if fixed := [name for name in dict.fromkeys(used) if used.count(name) > parameters.count(name)]:
        notes.append(
            f"Variables that are not plain values in its SQL are now frozen there: {format_list(fixed, 9)}. "
            "Edit the SQL to change them, or write a $parameter by hand."
        )
    return notes


def _jinja_in(template: str) -> str:
    return " ".join(_TAG.findall(_COMMENT.sub("", template)))


def _pattern(text: str) -> str:
    """Return a regular expression for a piece of a template, in which Jinja may have removed white space."""
    return r"\s*".join(map(re.escape, text.split()))
