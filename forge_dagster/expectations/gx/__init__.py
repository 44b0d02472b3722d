"""Runs expectations of Great Expectations on a table, with the verdicts that its exact values give."""
