"""The HTTP API under `/api/v1`. Like the console, it only translates: the services do the work, behind the policy.

Start with `app.py`, which takes a request to the function of its route.

- `call.py`: what such a function works with. `inputs.py` has the forms of bodies and query strings.
- `object_routes.py`, `decision_routes.py`, `query_routes.py`: those functions.
- `callers.py`, `limits.py`, `problems.py`: who asks, how much they may ask, and how they are refused.
- `cursors.py`: the tokens of pages and of the change feed. `json_values.py`: values as JSON.
- `surface.py`: what one role can use. `openapi.py` and `schemas.py` describe that.
- `client/`: writes a Python package for it.
"""
