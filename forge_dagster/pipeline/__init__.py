"""What all steps have in common: the `Step` protocol, the graph of steps, and deciding which of them are stale.

Start with `step.py`, and then read `manifest.py` and `staleness.py`.
"""
