"""What is recorded about a case's image, by which it can be judged later without reading it again."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict

from nnunet_unc.image_checks.features import ImageFeatures, measure_image
from nnunet_unc.image_checks.plausibility import ImageProblem, check_scan
from nnunet_unc.image_checks.shift_alarm import ShiftResult
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.nnunet.readers import Scan

if TYPE_CHECKING:
    from nnunet_unc.calibration.file import Calibration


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

    def shift(self, calibration: "Calibration | None") -> ShiftResult | None:
        """Compare the image with those of a calibration. Returns None if that cannot be told."""
        if calibration is None or calibration.shift_alarm is None:
            return None
        return calibration.shift_alarm.judge_scan(self.features)

    def objections(self, calibration: "Calibration | None") -> list[str]:
        """Say in sentences why no guarantee covers this image. There are none for an ordinary one."""
        sentences = [problem.message for problem in self.findings]
        if (shift := self.shift(calibration)) and shift.alarm:
            sentences.append(
                f"The image is unlike those of the calibration in its {', and in its '.join(shift.aspects)}."
            )
        return sentences
