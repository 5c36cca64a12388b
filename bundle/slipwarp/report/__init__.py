"""`report.html`: one page that shows a result and says how far to trust it."""

from slipwarp.report.later import write_report
from slipwarp.report.page import REPORT, SCAN_MM, STAGE_MM, render

__all__ = ["REPORT", "SCAN_MM", "STAGE_MM", "render", "write_report"]
