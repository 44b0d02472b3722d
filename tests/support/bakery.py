"""A dbt project with one of nearly everything, and a way to run the real dbt on it."""

import os
from pathlib import Path

import duckdb
import pytest
from projects import REPOSITORY, Scratch

#: `make test-slow` installs it.
DBT = Path(os.environ.get("FORGE_TEST_DBT", REPOSITORY / ".venv/dbt/bin/dbt"))

BAKERY = {
    "dbt_project.yml": """
        name: bakery
        profile: bakery
        flags: {send_anonymous_usage_stats: false}
        vars: {vat: 0.07, since: "2024-01-02", days: 30, scale: 2, kinds: [bread, cake]}
        on-run-end: ["select 1"]
        models: {bakery: {+materialized: table, staging: {+materialized: view, +tags: [staging]}}}
        seeds: {bakery: {raw_customers: {+schema: crm, +column_types: {zip: varchar(5)}}}}
        """,
    "profiles.yml": "bakery: {target: dev, outputs: {dev: {type: duckdb, path: bakery.duckdb}}}",
    "seeds/raw_customers.csv": "id,name,zip,vip,joined,seen,score,mixed,zoned,whole,blank,word\n"
    "1,Ada,01067,true,2023-05-01,2024-01-01 10:00:00,1.5,2024-01-01,2024-01-01T10:00:00Z,1.0,,yes\n"
    '2,"Bö, Jr.",24103,False,2023-06-01,2024-01-02 11:30:00,null,2024-01-01 10:00:00,2024-01-01T10:00:00.5,007,,NULL\n'
    "3, Cy ,,,,,2,,,,,no\n",
    "macros/euros.sql": "{% macro euros(cents) %}({{ cents }} / 100)::decimal(12, 2){% endmacro %}",
    "macros/positive.sql": "{% test positive(model, column_name) %}"
    "select * from {{ model }} where {{ column_name }} <= 0{% endtest %}",
    "models/staging/sources.yml": """
        sources:
          - name: crm
            schema: main_crm
            tables: [{name: customers, identifier: raw_customers}]
          - name: till
            schema: till
            tables:
              - name: sales
                description: What the till rang up.
                config: {loaded_at_field: sold_at, freshness: {warn_after: {count: 2, period: day}}}
                columns: [{name: id, data_tests: [unique]}]
        """,
    "models/staging/stg_customers.sql": "select raw_customers.* from {{ source('crm', 'customers') }}",
    "models/staging/stg_sales.sql": """
        -- Amounts are in cents at the till.
        select
            id,
            customer_id,
            kind,
            {{ euros('cents') }} as amount,
            sold_at
        from {{ source('till', 'sales') }}
        where sold_at >= date '{{ var("since") }}'
        """,
    "models/core/taxed.sql": """
        {{ config(materialized='ephemeral') }}
        with sales as (from {{ ref('stg_sales') }})
        select *, (amount * {{ var('vat') }})::decimal(12, 4) as tax from sales
        """,
    "models/core/orders.sql": """
        {{ config(materialized='incremental', unique_key='id', post_hook='analyze') }}
        select * from {{ ref('taxed') }}
        {% if is_incremental() %}
        where sold_at > (select max(sold_at) from {{ this }})
        {% endif %}
        """,
    "models/core/customers.sql": """
        with orders as (select * from {{ ref('taxed') }} where kind = 'cake'),
        spent as (select customer_id, sum(amount) as spent from {{ ref('orders') }} group by 1)
        select c.id, name, spent, (select count(*) from orders where orders.customer_id = c.id) as cakes,
            joined + interval {{ var('days') }} day < current_date as is_settled,
            '{{ ref("orders") }}' as origin
        from {{ ref('stg_customers') }} c left join spent on spent.customer_id = c.id
        """,
    "models/core/history.sql": """
        select customer_id,
        {% for kind in var('kinds') %}
            sum(amount) filter (kind = '{{ kind }}')::decimal(12, {{ var('scale') }}) as {{ kind }},
        {% endfor %}
        from {{ ref('orders') }} group by 1
        """,
    "models/core/biggest.sql": """
        {% set most = run_query('select max(cents) from till.sales').rows[0][0] if execute else 0 %}
        select {{ most }} as cents, count(*) as n from {{ ref('history') }}
        """,
    "models/odd/shuffled.sql": "select id, random() < 2 as chosen from {{ ref('orders') }}",
    "models/odd/chosen.sql": "select id from {{ ref('shuffled') }} where chosen",
    "models/odd/scored.py": "def model(dbt, session):\n    return dbt.ref('orders')\n",
    "models/odd/old.sql": "{{ config(enabled=false) }} select 1",
    "models/core/core.yml": """
        models:
          - name: customers
            description: One row for each customer.
            config: {contract: {enforced: true}}
            columns:
              - {name: id, data_type: integer, constraints: [type: primary_key], description: "The CRM's number."}
              - {name: name, data_type: varchar, data_tests: [not_null: {config: {where: "id < 3"}}]}
              - {name: spent, data_type: "decimal(38,2)"}
              - {name: cakes, data_type: bigint}
              - {name: is_settled, data_type: boolean, data_tests: [not_null: {config: {severity: warn}}]}
              - {name: origin, data_type: varchar}
          - name: orders
            columns:
              - {name: id, data_tests: [unique, not_null]}
              - {name: amount, data_tests: [positive]}
              - {name: kind, data_tests: [accepted_values: {arguments: {values: [bread, cake]}}]}
              - name: customer_id
                data_tests:
                  - relationships: {arguments: {to: "ref('customers')", field: id}}
                  - unique: {config: {error_if: ">5", warn_if: ">0"}}
        unit_tests:
          - name: adds_up_what_was_spent
            model: customers
            overrides: {vars: {days: 1}}
            given:
              - {input: "ref('stg_customers')", format: csv, rows: "id,name,joined\\n1,Ada,\\n"}
              - {input: "ref('orders')", rows: [{customer_id: 1, amount: 2}, {customer_id: 1, amount: 3.5}]}
              - {input: "ref('taxed')", format: sql, rows: "select 1 as customer_id, 'cake' as kind"}
            expect: {rows: [{id: 1, spent: 5.5, cakes: 1}]}
          - name: drops_old_sales
            model: stg_sales
            overrides: {vars: {since: "2024-03-01"}}
            given:
              - input: "source('till', 'sales')"
                rows: [{id: 1, cents: 150, sold_at: "2024-03-02"}, {id: 2, cents: 1, sold_at: "2024-02-02"}]
            expect: {format: csv, rows: "id,amount\\n1,1.50\\n"}
        exposures:
          - {name: board, type: dashboard, owner: {name: Finance}, depends_on: ["ref('customers')"]}
        """,
    "tests/no_free_cake.sql": "select * from {{ ref('taxed') }} where kind = 'cake' and amount = 0",
    "snapshots/sales_history.sql": """
        {% snapshot sales_history %}
        {{ config(unique_key='id', strategy='timestamp', updated_at='sold_at') }}
        select * from {{ source('till', 'sales') }}
        {% endsnapshot %}
        """,
}
_TILL = """
    CREATE SCHEMA till;
    CREATE TABLE till.sales AS
    SELECT n::INT AS id, (n % 2 + 1)::INT AS customer_id, ['bread', 'cake'][n % 3 % 2 + 1] AS kind, n * 105 AS cents,
        TIMESTAMP '2024-01-01' + to_hours(n * 9) AS sold_at
    FROM range(1, 13) t(n)
"""


def run_dbt(project, *arguments):
    if not DBT.exists():
        pytest.skip("dbt is not installed. make test-slow installs it.")
    return project.shell(DBT, "--no-version-check", *arguments, env={"DO_NOT_TRACK": "1"})


def built_by_dbt(folder):
    """Returns the bakery after dbt build and a plain dbt compile, so that its incremental model has its filter."""
    bakery = Scratch(folder).write(BAKERY)
    with duckdb.connect(bakery.root / "bakery.duckdb") as connection:
        connection.execute(_TILL)
    # The seed stands for a source, which dbt does not know.
    run_dbt(bakery, "seed")
    run_dbt(bakery, "build")
    run_dbt(bakery, "compile")
    return bakery
