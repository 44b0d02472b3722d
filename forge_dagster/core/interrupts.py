"""Tells a request to stop from an error in the code that was running."""


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception is Ctrl-C, or what Dagster raises in its place when a run is cancelled.

    Dagster's class is recognised by its name, since this layer must not import Dagster.
    """
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_interrupt, error.exceptions))
    return isinstance(error, KeyboardInterrupt) or type(error).__name__ == "DagsterExecutionInterruptedError"
