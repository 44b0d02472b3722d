"""The console: web pages on which people look at objects, review matches, resolve conflicts and run actions.

Start with `app.py`, which routes each request. `auth.py` finds out who is asking, and `context.py` opens a session for
them. A page is a function in one of the `*_pages.py` modules that returns the values for the template of the same
name, and `forms.py` passes decisions on to `Project`. The console enforces no rights of its own: the services do.

`static/dagre/` is the graph layout library dagre 3.1.5, as its makers publish it, with its licence.
"""
