import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ["nnUNet_def_n_proc"] = "1"  # read when nnU-Net is imported; each process imports torch anew
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and threads only slow such small networks
if find_spec("hypothesis"):  # benchmarks/device_check.py runs the tests of the devices with pytest alone
    from hypothesis import settings

    settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot send a captured log that holds a file name which is not UTF-8."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("NNUNET_UNC_TEST_DATA")):
        pytest.skip("NNUNET_UNC_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Checks its exit status, and returns all that it printed."""
    from nnunet_unc.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        assert "Traceback" not in printed
        return printed

    return run


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def open_page(browser):
    """Opens a file offline. Afterwards, no script may have failed and nothing but files may have been asked for."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}), []

    def open_(path):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request)
        )
        page.goto(path.as_uri())
        return page

    yield open_
    context.close()
    assert not problems
