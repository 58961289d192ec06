"""What is recorded about a case's image, by which it can be judged later without reading it again."""

from pydantic import BaseModel, ConfigDict

from nnunet_unc.image_checks.features import ImageFeatures, measure_image
from nnunet_unc.image_checks.plausibility import ImageProblem, check_scan
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.nnunet.readers import Scan


class ScanRecord(BaseModel):
    """The ways in which an image is not what the model knows, and the features that a shift alarm compares."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    findings: tuple[ImageProblem, ...]  # the stored name; elsewhere a finding is a lesion or a candidate
    features: ImageFeatures

    @classmethod
    def of(cls, scan: Scan, training: TrainingImages) -> "ScanRecord":
        """Check and measure a scan as the model's reader gives it."""
        return cls(findings=tuple(check_scan(scan, training)), features=measure_image(scan, training))

    @property
    def is_unusable(self) -> bool:
        """Whether a prediction for this image means nothing."""
        return any(problem.verdict == "unusable" for problem in self.findings)
