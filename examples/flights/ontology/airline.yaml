object: Airline
key: code
properties:
  code: {type: text}
  name: {type: text, required: true}
---
mapping: airline_list
object: Airline
reads: airlines
key: [carrier]
properties: {code: carrier, name: name}
---
link: serves
description: An airline flies from New York to an airport, from its first flight there on.
between: [Airline, Airport]
cardinality: many_to_many
properties:
  flights: {type: integer, min: 1}
---
mapping: schedule
link: serves
reads: routes
key: [carrier, dest]
valid_from: first_flight
properties: {from_key: carrier, to_key: dest, flights: flights}
