"""Everything that FORGE builds is a step: it has a fingerprint, knows its columns and stages its tables."""
