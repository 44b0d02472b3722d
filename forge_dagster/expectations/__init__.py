"""Conditions on a dataset's rows, checked before it is published."""
