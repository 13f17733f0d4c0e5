"""The present, for the code that may know it."""

import time


def now() -> int:
    return time.time_ns() // 1000
