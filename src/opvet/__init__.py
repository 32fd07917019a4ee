"""Find, locate, explain and work around silently wrong kernels."""

from ._api import replay, sweep, verify
from ._errors import UsageError
from ._report.record import FindingRecord, Report
from ._version import __version__

__all__ = ["FindingRecord", "Report", "UsageError", "__version__", "replay", "sweep", "verify"]
