"""What FORGE knows about DuckDB's functions by their names, since a syntax tree says nothing about them."""

from forge_dagster.sql.tree import Tree, function_name


def name_set(text: str) -> frozenset[str]:
    """Turn names that are separated by white space into a set."""
    return frozenset(text.split())


#: Every aggregate function. A test compares this list with DuckDB's catalog.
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
#: DuckDB's own macros that call unnest, and so make several rows of one. A test compares this list with its catalog.
UNNESTING_MACROS = name_set("generate_subscripts regexp_split_to_table")
#: Table functions that only compute, and read nothing.
PURE_TABLE_FUNCTIONS = name_set("generate_series json_each json_tree range repeat repeat_row unnest")


def is_aggregate(node: Tree) -> bool:
    """Return whether a node calls an aggregate function without OVER."""
    return node.get("class") == "FUNCTION" and function_name(node) in AGGREGATES
