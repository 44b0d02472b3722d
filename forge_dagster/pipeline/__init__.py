"""What all steps have in common: the `Step` protocol, the graph of steps, and deciding which of them are stale."""
