"""Find, locate, explain and work around silently wrong kernels."""

from ._api import assert_matches, replay, sweep, sweep_kernel, verify, watch
from ._custom import register_operator
from ._errors import UsageError
from ._report.record import FindingRecord, Report
from ._version import __version__

__all__ = [
    "FindingRecord",
    "Report",
    "UsageError",
    "__version__",
    "assert_matches",
    "register_operator",
    "replay",
    "sweep",
    "sweep_kernel",
    "verify",
    "watch",
]
