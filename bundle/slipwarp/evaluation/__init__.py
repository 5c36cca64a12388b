"""Measures of any tool's registration, from the user's files."""

from slipwarp.evaluation.evaluating import Evaluation, compare, evaluate
from slipwarp.evaluation.landmarks import landmark_figures
from slipwarp.evaluation.structures import structure_figures

__all__ = ["Evaluation", "compare", "evaluate", "landmark_figures", "structure_figures"]
