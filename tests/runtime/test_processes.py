"""Many cases go to worker processes, which must give what threads give."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import fakes
import psutil
import pytest

from nnunet_unc.errors import UserError
from nnunet_unc.runtime import parallel, processes
from nnunet_unc.runtime.parallel import Processes, executor, run_all, run_cases

CASES = [f"c{number}" for number in range(24)]


@pytest.fixture
def starts(monkeypatch):
    """A list that grows whenever a command asks for processes."""
    counts, start = [], processes.ProcessExecutor.__init__
    monkeypatch.setattr(processes.ProcessExecutor, "__init__", lambda self, n: counts.append(n) or start(self, n))
    return counts


def test_every_command_writes_the_same_files_in_processes(tmp_path, cli, monkeypatch, starts):
    maps = {case: fakes.blobs(3, seed=number) for number, case in enumerate(CASES)}
    members = fakes.make_members(tmp_path, maps)
    images = ["--images", fakes.make_images(tmp_path / "in", CASES, shape=(10, 24, 22))]
    reference = ["--reference", members[0]]
    commands = [
        (0, "combine", "-i", *members, "-o", "out"),
        (0, "calibrate", "-i", "out", *reference, "--held-out", "--method", "temperature", "-o", "fit.json"),
        (0, "apply", "-i", "out", "--calibration", "fit.json", "-o", "applied"),
        (0, "report", "-i", "applied", *reference, "-o", "report"),
        (0, "triage", "-i", "applied", "-o", "triage"),
        (0, "review", "-i", "applied", *images, "-o", "review"),
        (0, "export", "-i", "applied", "--format", "slicer", "-o", "slicer"),
        (2, "explain", "--train", "out", *images, "--atlas", "none", "--scale", "case", "-o", "why"),
    ]
    printed = {}
    for side, fewest in (("threads", len(CASES) + 1), ("processes", len(CASES))):
        monkeypatch.setattr(parallel, "MIN_CASES_FOR_PROCESSES", fewest)
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        for status, *command in commands:
            starts.clear()
            printed[side, command[0]] = sorted(cli(*command, "-np", 2, status=status).splitlines())
            assert bool(starts) == (side == "processes"), command[0]
        (tmp_path / "work").rename(tmp_path / side)
    assert fakes.contents(tmp_path / "processes") == fakes.contents(tmp_path / "threads")
    assert all(printed["processes", name] == printed["threads", name] for _, name, *_ in commands)


def test_a_process_follows_its_callers_folder_and_environment(tmp_path, monkeypatch):
    for name in ("first", "second"):  # the second time, the processes are there already
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("nnUNet_raw", name)
        with executor(Processes(2)) as pool:
            seen = run_all(lambda _: (os.getpid(), Path.cwd().name, os.environ["nnUNet_raw"]), range(4), pool)
        assert {found[1:] for found in seen} == {(name, name)}
        assert os.getpid() not in [pid for pid, *_ in seen]


def test_the_environment_is_not_written_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("A_PASSWORD", "open sesame")
    with executor(Processes(2)) as pool:
        assert run_all(os.getenv, ["A_PASSWORD"], pool) == ["open sesame"]
        written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert written and not any(b"open sesame" in content for content in written)


def test_warnings_and_failures_come_back(caplog):
    def job(case):
        if case == "b":
            raise UserError("It is broken.")
        logging.getLogger("nnunet_unc.job").warning("%s is odd.", case)
        return case.upper()

    failures = {}
    with executor(Processes(2)) as pool:
        assert run_cases(job, ["a", "b", "c"], failures, pool) == {"a": "A", "c": "C"}
    assert failures == {"b": "It is broken."}
    assert {"a is odd.", "c is odd."} <= set(caplog.messages)


def test_the_processes_end_with_a_killed_command(tmp_path):
    script = (
        "import os, time\n"
        "from nnunet_unc.parallel import Processes, executor, run_all\n"
        "with executor(Processes(2)) as pool:\n"
        "    run_all(lambda _: (print(os.getpid(), flush=True), time.sleep(600)), range(2), pool)"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as command:
        workers = [psutil.Process(int(command.stdout.readline())) for _ in range(2)]
        command.kill()

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, workers))
