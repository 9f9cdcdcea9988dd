"""Thread and garbage-collector settings for otafl's own processes. Importing the package does not apply them."""

import gc
import os


def tune_process() -> None:
    """Make idle maths threads sleep, and garbage collection rarer. Call it before numpy and torch are imported."""
    # Idle maths threads spin by default. On a busy machine that multiplies the processor time of a small model.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Torch and Sionna load a million objects that last, which the collector would search again and again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
