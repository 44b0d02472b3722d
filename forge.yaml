name: acme

sources:
  # The CRM exports all of its customers each month.
  crm_customers:
    path: data/crm/*.csv
    mode: snapshot
    key: [customer_no]
    dated_by: "customers_%Y-%m-%d.csv"
    columns: {since: date}

  # The ERP writes Windows-1252 with semicolons and decimal commas, which FORGE works out by itself.
  erp_products:
    path: data/erp/products.csv
    mode: snapshot
    key: [sku]
    columns: {price: "decimal(10,2)", listed_on: date}
  erp_staff: {path: data/erp/staff.csv, mode: snapshot}
  erp_accounts: {path: data/erp/accounts.csv, mode: snapshot}

  # The warehouse keeps its stock in a database. forge fetch reads the rows that have changed.
  erp_stock:
    database: {url: "sqlite:///data/erp/warehouse.db", table: stock, cursor: counted_at}
    key: [sku]
    every: 15m
    columns: {sku: text, on_hand: bigint, counted_at: timestamp}

  # The web shop sends each new, changed and deleted order.
  shop_orders:
    path: data/shop/*.jsonl
    key: [id]
    order_by: _line
    deleted_when: op = 'D'
    columns: {id: bigint, quantity: integer, amount: "decimal(12,2)", ordered_at: timestamptz}
  shop_profiles: {path: data/shop/profiles.csv, mode: snapshot}
  shop_newsletter: {path: data/shop/newsletter.csv, mode: snapshot}
  shop_watchlist: {path: data/shop/watchlist.csv, mode: snapshot}
