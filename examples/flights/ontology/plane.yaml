object: Plane
key: tailnum
properties:
  tailnum: {type: text}
  model: {type: text, required: true}
  seats: {type: integer}
  flights: {type: integer}
  last_flight: {type: date}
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
