"""Training and evaluation on MONAI's engines."""

from slipwarp.training.blocks import BlockObjective, BodySamples
from slipwarp.training.breathing_objective import BreathingObjective
from slipwarp.training.breathing_samples import BreathingSamples
from slipwarp.training.cases import BreathingCases, OrganCases
from slipwarp.training.evaluator import RegistrationEvaluator
from slipwarp.training.organs import OrganEvaluator, OrganObjective, OrganSamples
from slipwarp.training.patients import Cohort
from slipwarp.training.processes import join_processes, leave_processes
from slipwarp.training.stages import StagedTraining
from slipwarp.training.trainer import RegistrationTrainer

__all__ = [
    "BlockObjective",
    "BodySamples",
    "BreathingCases",
    "BreathingObjective",
    "BreathingSamples",
    "Cohort",
    "OrganCases",
    "OrganEvaluator",
    "OrganObjective",
    "OrganSamples",
    "RegistrationEvaluator",
    "RegistrationTrainer",
    "StagedTraining",
    "join_processes",
    "leave_processes",
]
