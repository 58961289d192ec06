"""No two threads are ever inside ITK's readers and writers at once.

ITK's NIfTI reader and its NRRD library keep state that all threads share, and calls that overlap corrupt the heap. That
happens too rarely to wait for, so these tests make each call slow and look for the overlap itself.
"""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_unc.io.nnunet.readers import Reader

THREADS = 3
FILE_CALLS = [
    (sitk.ImageFileReader, "ReadImageInformation"),
    (sitk.ImageFileReader, "Execute"),
    (sitk.ImageFileWriter, "Execute"),
]
"""`sitk.ReadImage` and `sitk.WriteImage` go through these too."""


def watch_file_calls(monkeypatch):
    """Return a list that gets, at the start of each of ITK's file calls, the number of threads inside one."""
    inside, counts = set(), []

    def watched(method):
        @functools.wraps(method)
        def call(*arguments):
            inside.add(threading.get_ident())
            counts.append(len(inside))
            try:
                time.sleep(0.02)
                return method(*arguments)
            finally:
                inside.remove(threading.get_ident())

        return call

    for itk_class, name in FILE_CALLS:
        monkeypatch.setattr(itk_class, name, watched(getattr(itk_class, name)))
    return counts


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_threads_take_turns_in_itk(tmp_path, monkeypatch, ending):
    voxels = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    scan = tmp_path / f"scan{ending}"
    sitk.WriteImage(sitk.GetImageFromArray(voxels), scan)
    reader = Reader("SimpleITKIO")
    counts = watch_file_calls(monkeypatch)

    def copy_scan(number):
        """Read as `predict` does, write a map, and read that as `report` does."""
        loaded = reader.read([scan])
        copy = tmp_path / f"copy{number}{ending}"
        reader.format.write(copy, loaded.channels[0], loaded.grid)
        return reader.format.read(copy, loaded.grid)

    with ThreadPoolExecutor(THREADS) as pool:
        for copied in pool.map(copy_scan, range(THREADS)):
            np.testing.assert_array_equal(copied, voxels)
    assert max(counts) == 1
