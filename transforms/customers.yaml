description: Customers with a clean name and email, and their sales region.
key: [customer_no]
expect:
  - not_null: [name]
  - matches: {column: email, pattern: '[^@ ]+@[^@ ]+'}
    severity: warn
tests:
  - name: cleans name and email, and finds the region
    given:
      crm_customers: [{customer_no: C1, first_name: " Ada", last_name: Berg, email: " Ada@Example.org", country: DE}]
      regions: [{country: DE, region: DACH}]
    then: [{customer_no: C1, name: Ada Berg, email: ada@example.org, region: DACH}]
  - name: keeps a customer with missing values
    given:
      crm_customers: [{customer_no: C1, last_name: Berg}, {customer_no: C2}]
      regions: [{country: DE, region: DACH}]
    then:
      - {customer_no: C1, name: Berg, email: null, region: Other}
      - {customer_no: C2, name: null, email: null, region: Other}
