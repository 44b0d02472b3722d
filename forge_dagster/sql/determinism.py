"""The same inputs and code give the same result: what a query may not do, and what it should not."""

from collections.abc import Iterator

from forge_dagster.sql.tree import Tree, arguments, find_modifier, function_name, walk


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


CLOCK = name_set(
    """ago current_date current_localtime current_localtimestamp current_time current_timestamp get_current_time
    get_current_timestamp localtime localtimestamp now pg_conf_load_time pg_postmaster_start_time today
    transaction_timestamp"""
)
CHANCE = name_set("gen_random_uuid random reservoir_quantile setseed uuid uuidv4 uuidv7")
SESSION = name_set(
    """current_catalog current_connection_id current_database current_query current_query_id current_role
    current_schema current_schemas current_setting current_transaction_id current_user currval getenv getvariable
    in_search_path nextval pg_sleep session_user setval sleep_ms stats txid_current vector_type version write_log"""
)
#: These also work without brackets.
_BARE = name_set("current_date current_time current_timestamp localtime localtimestamp")
#: Table functions that only compute.
PURE_TABLE_FUNCTIONS = name_set("generate_series json_each json_tree range repeat repeat_row unnest")
_QUERIES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
#: DuckDB's parser does not tell these from other functions. A test holds the list to its catalog.
AGGREGATES = name_set(
    """any_value approx_count_distinct approx_quantile approx_top_k arbitrary arg_max arg_max_null arg_max_nulls_last
    arg_min arg_min_null arg_min_nulls_last argmax argmin array_agg avg bit_and bit_or bit_xor bitstring_agg bool_and
    bool_or combine_aggr corr count count_if count_star countif covar_pop covar_samp decimal_average entropy favg first
    fsum geomean geometric_mean group_concat histogram histogram_exact json_group_array json_group_object
    json_group_structure kahan_sum kurtosis kurtosis_pop last list listagg lttb mad max max_by mean median min min_by
    mode product quantile quantile_cont quantile_disc regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope
    regr_sxx regr_sxy regr_syy reservoir_quantile sem skewness stddev stddev_pop stddev_samp string_agg sum
    sum_no_overflow sumkahan var_pop var_samp variance variant_group_array variant_group_object wavg weighted_avg"""
)
#: Aggregates whose result depends on the order of their rows.
ORDER_SENSITIVE_AGGREGATES = name_set(
    "any_value arbitrary array_agg first group_concat json_group_array last list listagg string_agg"
)
#: Window functions whose result depends on the order of tied rows.
ORDER_SENSITIVE_WINDOWS = name_set("fill first_value lag last_value lead nth_value ntile row_number")

Breach = tuple[Tree, str, str]


def find_forbidden(tree: Tree) -> Iterator[Breach]:
    """Each node that is not allowed, with what is wrong and what to do."""
    for node in walk(tree):
        kind, name = node.get("type"), function_name(node)
        if kind == "COLUMN_REF" and len(node["column_names"]) == 1 and node["column_names"][0].lower() in _BARE:
            name = node["column_names"][0].lower()
        if name in CLOCK or (name == "age" and len(arguments(node)) + bool(node.get("schema")) == 1):
            yield node, f"{name} depends on the clock.", "Use a parameter or a column, or the expectation fresh."
        elif name in CHANCE:
            yield node, f"{name} depends on chance.", "Derive the value from the row, as with sha256 of its key."
        elif name in SESSION:
            yield node, f"{name} depends on where the query runs.", "Use a parameter."
        elif kind == "TABLE_FUNCTION" and node["function"].get("schema", "").lower() in ("objects", "links"):
            hint = "Remove the brackets. Other times are for forge query."
            yield node["function"], "A transform reads objects and links as they hold now.", hint
        elif kind == "TABLE_FUNCTION" and (called := function_name(node["function"])) not in PURE_TABLE_FUNCTIONS:
            hint = "Declare the files as a source in forge.yaml, and read that by its name."
            yield node["function"], f"{called} reads something that is not a declared input.", hint
        elif kind == "SHOW_REF":
            yield node, "DESCRIBE, SHOW and SUMMARIZE are not repeatable.", "Write a SELECT."
        elif isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERIES:
            yield node, f"{kind.partition('_')[0]} writes.", "A transform is one SELECT, and FORGE writes its result."
        if node.get("sample"):
            yield node, "A sample depends on chance.", "Filter by a hash of the key instead."


def find_order_dependent(tree: Tree) -> Iterator[Breach]:
    """Each node whose result depends on an order that the query leaves open."""
    for node in walk(tree):
        name, window = function_name(node), node.get("class") == "WINDOW"
        if (
            window
            and name in ORDER_SENSITIVE_WINDOWS | ORDER_SENSITIVE_AGGREGATES
            and not (node["orders"] or node["arg_orders"])
        ):
            yield node, f"{name} without ORDER BY may differ from run to run.", "Order it by a unique key."
        elif not window and name in ORDER_SENSITIVE_AGGREGATES and not node["order_bys"]["orders"]:
            yield node, f"{name} without ORDER BY may differ from run to run.", f"Write {name}(... ORDER BY ...)."
        elif "modifiers" in node and not find_modifier(node, "ORDER"):
            if (limit := find_modifier(node, "LIMIT")) and (bound := limit["limit"] or limit["offset"]):
                yield bound, "LIMIT without ORDER BY may keep other rows in each run.", "Order by a unique key."
            elif (distinct := find_modifier(node, "DISTINCT")) and distinct["distinct_on_targets"]:
                message = "DISTINCT ON without ORDER BY may keep other rows in each run."
                yield distinct["distinct_on_targets"][0], message, "Order by a unique key."
