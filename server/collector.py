"""The garbage collector's settings, for both processes."""

import gc

YOUNG_OBJECTS = 5000  # more than a step's outputs, which would set off collections that walk every open stream


def calm_collector() -> None:
    """To be called once everything has loaded."""
    gc.freeze()  # or a full collection walks every library in the middle of a step
    gc.set_threshold(YOUNG_OBJECTS)
