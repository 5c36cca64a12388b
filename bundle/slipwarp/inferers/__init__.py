"""Coarse alignment, the network's forward pass, and per-pair refinement."""

from slipwarp.inferers.coarse import CoarseAlignment
from slipwarp.inferers.guidance import OrganGuidance
from slipwarp.inferers.prediction import Prediction
from slipwarp.inferers.refinement import Refinement
from slipwarp.inferers.registration import Estimate, RegistrationInferer

__all__ = ["CoarseAlignment", "Estimate", "OrganGuidance", "Prediction", "Refinement", "RegistrationInferer"]
