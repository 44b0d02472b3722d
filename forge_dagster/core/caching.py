"""A `cached_property` that is safe for steps that run side by side."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    def cached_property(function: Callable[[Any], Any]) -> Any:
        """Return Python's own, without the lock that it has up to Python 3.11.

        All instances of a class share that lock. So two threads that each compute a property which needs another can
        wait for each other for ever.
        """
        descriptor = functools.cached_property(function)  # noqa: TID251
        descriptor.lock = nullcontext()
        return descriptor
