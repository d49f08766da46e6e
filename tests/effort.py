"""How much a run tries. It follows HYPOTHESIS_PROFILE."""

from hypothesis import settings


def is_quick():
    return settings.default.max_examples < settings.get_profile("full").max_examples
