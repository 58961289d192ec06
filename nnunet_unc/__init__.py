"""Uncertainty and calibration for nnU-Net. Each name is imported on first use, so that commands start at once."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Calibration": "calibration.fitted",
    "CasesFailedError": "errors",
    "Ensemble": "inference.network.ensemble",
    "LesionOptions": "lesions.masks",
    "LesionUncertainty": "workflows.lesions",
    "Moments": "inference.moments",
    "Prediction": "inference.prediction",
    "Reliability": "calibration.reliability",
    "UserError": "errors",
    "apply": "workflows.apply",
    "calibrate": "workflows.calibrate",
    "combine": "workflows.combine",
    "configure": "workflows.configure",
    "correct_bias": "workflows.correct_bias",
    "ensemble_moments": "inference.moments",
    "explain": "workflows.explain",
    "lesion_radiomics": "interpret.radiomics.table",
    "lesion_uncertainty": "workflows.lesions",
    "model_folders": "io.nnunet",
    "predict": "workflows.predict",
    "reliability": "calibration.reliability",
    "write_report": "workflows.report",
    "write_review": "workflows.review",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from nnunet_unc.calibration.fitted import Calibration as Calibration
    from nnunet_unc.calibration.reliability import Reliability as Reliability
    from nnunet_unc.calibration.reliability import reliability as reliability
    from nnunet_unc.errors import CasesFailedError as CasesFailedError
    from nnunet_unc.errors import UserError as UserError
    from nnunet_unc.inference.moments import Moments as Moments
    from nnunet_unc.inference.moments import ensemble_moments as ensemble_moments
    from nnunet_unc.inference.network.ensemble import Ensemble as Ensemble
    from nnunet_unc.inference.prediction import Prediction as Prediction
    from nnunet_unc.interpret.radiomics.table import lesion_radiomics as lesion_radiomics
    from nnunet_unc.io.nnunet import model_folders as model_folders
    from nnunet_unc.lesions.masks import LesionOptions as LesionOptions
    from nnunet_unc.workflows.apply import apply as apply
    from nnunet_unc.workflows.calibrate import calibrate as calibrate
    from nnunet_unc.workflows.combine import combine as combine
    from nnunet_unc.workflows.configure import configure as configure
    from nnunet_unc.workflows.correct_bias import correct_bias as correct_bias
    from nnunet_unc.workflows.explain import explain as explain
    from nnunet_unc.workflows.lesions import LesionUncertainty as LesionUncertainty
    from nnunet_unc.workflows.lesions import lesion_uncertainty as lesion_uncertainty
    from nnunet_unc.workflows.predict import predict as predict
    from nnunet_unc.workflows.report import write_report as write_report
    from nnunet_unc.workflows.review import write_review as write_review
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
