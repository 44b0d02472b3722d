description: The customers in the CRM's newest export.
expect:
  - references: {column: country, to: regions.country}
    severity: warn
