"""Who may read and decide what. The console, the command line and Python all pass through here.

`policy.py` has the questions that services ask, and the answers for a caller without a role. `role.py` has the answers
for a role, with the help of `stored_markings.py` (which columns are marked) and `masking_sql.py` (how they are masked).
"""
