"""The second step of a type: it resolves records into the objects that are valid now.

Start with `step.py`. `claims.py` finds the object of each row, `conflicts.py` holds back references that contradict
each other, and `resolution.py` picks one value for each property. `state.py` says what is stored with the result.
"""
