"""The samples with which PyTorch tests its own operators and layers."""

import warnings

from hypothesis import settings

__all__ = ["module_db", "op_db"]

our_profile = settings.get_current_profile_name()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
settings.load_profile(our_profile)  # those imports load PyTorch's own
