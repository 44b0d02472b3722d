object: Plane
key: tailnum
properties:
  tailnum: {type: text}
  model: {type: text}
  seats: {type: integer, min: 1}
  flights: {type: integer}
  last_flight: {type: date}
  operator: {type: reference, to: Airline}
---
mapping: plane_list
object: Plane
reads: plane_use
key: [tailnum]
properties:
  tailnum: tailnum
  model: {sql: "manufacturer || ' ' || model"}
  seats: seats
  flights: flights
  last_flight: last_flight
---
mapping: schedule
object: Plane
reads: plane_carriers
key: [tailnum, carrier]
properties: {tailnum: tailnum, operator: carrier}
---
link: operates
between: [Airline, Plane]
cardinality: one_to_many
via: Plane.operator
