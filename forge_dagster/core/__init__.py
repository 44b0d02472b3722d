"""Values that every package shares: errors, table names and states, data types, quoting and digests."""
