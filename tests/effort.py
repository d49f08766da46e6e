"""How much a run tries. It follows HYPOTHESIS_PROFILE."""

import os


def is_quick():
    return os.environ.get("HYPOTHESIS_PROFILE", "quick") in ("quick", "brief")


def every_other_if_quick(cases, first=0):
    return list(cases)[first::2] if is_quick() else list(cases)
