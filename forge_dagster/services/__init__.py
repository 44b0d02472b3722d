"""Reading what was built, and recording what people decide. `Project` calls these, so every interface shares them.

Start with `session.py`. A service opens one session, which holds the engine, the tables at a point in time and the
caller's access policy (`access/`). It then does its work and returns a class of `results.py`.

- Reading: `query`, `show`, `trace`, `objects/` for lists, search and links, `journal`, `rejects`,
  and `matching.explain_match`.
- Deciding: `decisions` and `actions`, whose webhooks are called through `outbox`.
- Looking after the store, which takes no role: `verify` and `maintain`.
"""
