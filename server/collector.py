"""The garbage collector's settings, for both processes."""

import gc

LOADING_OBJECTS = 200_000
YOUNG_OBJECTS = 5000  # more than a step's outputs, which would set off collections that walk every open stream


def defer_collector() -> None:
    """Importing makes little garbage, and looking for it at the usual pace would take a second of the start."""
    gc.set_threshold(LOADING_OBJECTS)


def calm_collector() -> None:
    """To be called once everything has loaded."""
    gc.freeze()  # or a full collection walks every library in the middle of a step
    gc.set_threshold(YOUNG_OBJECTS)
