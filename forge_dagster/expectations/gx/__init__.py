"""Checks `gx` expectations with Great Expectations (GX), so that the result is the one that the exact values give.

GX works on pandas, which would round decimals and large integers and lose dates. So DuckDB does all comparing and
calculating, and GX only receives stand-ins that pandas holds exactly, such as the ranks of the values.

Start with `expectation`. `inputs` chooses the stand-ins for each type of expectation, and `ranks` computes the most
common ones. `conditions` translates a `row_condition` to SQL. `operands`, `floats` and `quotients` compare values of
different types without rounding, `column_types` knows the names of types, and `library` makes all calls into GX.
"""
