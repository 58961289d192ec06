"""What the tests of random use share: their budget, interruptions, and what a user sees and does in a folder."""

import json
import os
import re
import threading
from contextlib import contextmanager

import nrrd
import pytest

EXAMPLES = int(os.environ.get("RANDOM_USE_EXAMPLES", 30))
_KILLED = 9


def visible(folder):
    """The bytes of the files that a user sees, by name."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if "/." not in f"/{name}"}


@contextmanager
def before_each_change(action):
    """Call `action()` just before any file is renamed or deleted, while no other thread can do either."""
    lock = threading.Lock()

    def preceded(function):
        def call(*arguments, **options):
            with lock:
                action()
                return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, preceded(getattr(os, name)))
        yield


def run_and_kill(job, is_time):
    """Run `job` in a child that dies, with no clean-up, at the first rename or deletion before which `is_time()`."""
    if (child := os.fork()) == 0:
        try:
            with before_each_change(lambda: is_time() and os._exit(_KILLED)):
                job()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _KILLED


def page_data(page):
    """The JSON data in the bytes of a review.html."""
    return json.loads(re.search(rb'<script id="data" type="application/json">(.*?)</script>', page, re.DOTALL)[1])


def paint(path, voxel, saved_as=None):
    """Add a voxel (z, y, x) to the first segment of an exported file, and save that as 3D Slicer would."""
    voxels, header = nrrd.read(str(path), index_order="C")
    layers = voxels.reshape(*voxels.shape[:3], -1)
    layers[(*voxel, int(header["Segment0_Layer"]))] = int(header["Segment0_LabelValue"])
    saved_as = saved_as or path
    saved_as.parent.mkdir(exist_ok=True)
    nrrd.write(str(saved_as), layers.reshape(voxels.shape), header, index_order="C")
    return saved_as
