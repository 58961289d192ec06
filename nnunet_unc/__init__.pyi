from .calibration.fitted import Calibration as Calibration
from .calibration.reliability import Reliability as Reliability
from .calibration.reliability import reliability as reliability
from .errors import CasesFailedError as CasesFailedError
from .errors import UserError as UserError
from .inference.ensemble import Ensemble as Ensemble
from .interpret.radiomics.table import lesion_radiomics as lesion_radiomics
from .io.nnunet import model_folders as model_folders
from .lesions.masks import LesionOptions as LesionOptions
from .uncertainty.arrays import LesionUncertainty as LesionUncertainty
from .uncertainty.arrays import lesion_uncertainty as lesion_uncertainty
from .uncertainty.moments import Moments as Moments
from .uncertainty.moments import ensemble_moments as ensemble_moments
from .uncertainty.prediction import Prediction as Prediction
from .workflows.apply import apply as apply
from .workflows.calibrate import calibrate as calibrate
from .workflows.combine import combine as combine
from .workflows.configure import configure as configure
from .workflows.correct_bias import correct_bias as correct_bias
from .workflows.explain import explain as explain
from .workflows.predict import predict as predict
from .workflows.report import write_report as write_report
from .workflows.review import write_review as write_review

__version__: str
