"""The graph, and what in it is stale. Needs only file stats, digests and the ledger, and imports nothing heavy."""
