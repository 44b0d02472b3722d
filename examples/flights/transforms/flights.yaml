description: Every flight that was scheduled to leave New York in 2013.
expect:
  - references: {column: carrier, to: airlines.carrier}
  - references: {column: origin, to: airports.faa}
  - references: {column: dest, to: airports.faa}
    severity: warn
  - references: {column: tailnum, to: planes.tailnum}
    severity: warn
