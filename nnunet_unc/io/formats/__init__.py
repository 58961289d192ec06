"""The kinds of image file that nnU-Net reads, in the order in which the file stores them and in any data type.

nnU-Net's own `write_seg` casts to integers, so it cannot write maps.
"""

from nnunet_unc.io.formats.base import ImageFormat
from nnunet_unc.io.formats.itk import ITK_FILE_LOCK, itk_grid
from nnunet_unc.io.formats.medical import NOTED_ENDINGS, Itk, MedicalFormat, Nibabel
from nnunet_unc.io.formats.pictures import Picture, TiffStack

__all__ = [
    "ITK_FILE_LOCK",
    "NOTED_ENDINGS",
    "ImageFormat",
    "Itk",
    "MedicalFormat",
    "Nibabel",
    "Picture",
    "TiffStack",
    "itk_grid",
]
