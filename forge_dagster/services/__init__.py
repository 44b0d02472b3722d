"""Building, and reading what was built."""
