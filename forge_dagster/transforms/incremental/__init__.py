"""Derives from a query how its result changes when its inputs do.

A query is a tree of relations. Each can give its rows before and after, those rows for some keys only, and its
net change. Generated SQL is the user's own, with other tables in place of the ones that it names.
"""
