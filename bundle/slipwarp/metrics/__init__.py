"""Measures of a finished registration."""

from slipwarp.metrics.agreement import pattern_correlation
from slipwarp.metrics.cumulative import (
    FoldingMetric,
    LandmarkErrorMetric,
    OrganOverlapMetric,
    PatternCorrelationMetric,
    SlipMetric,
)
from slipwarp.metrics.folding import jacobian_figures
from slipwarp.metrics.landmarks import landmark_errors_mm
from slipwarp.metrics.overlap import organ_overlap
from slipwarp.metrics.slip import Slip, compare_slip

__all__ = [
    "FoldingMetric",
    "LandmarkErrorMetric",
    "OrganOverlapMetric",
    "PatternCorrelationMetric",
    "Slip",
    "SlipMetric",
    "compare_slip",
    "jacobian_figures",
    "landmark_errors_mm",
    "organ_overlap",
    "pattern_correlation",
]
