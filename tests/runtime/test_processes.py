"""Many cases go to worker processes, which must give what threads give."""

import logging
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fakes
import psutil
import pytest

from nnunet_unc.errors import UserError
from nnunet_unc.runtime import parallel, processes
from nnunet_unc.runtime.parallel import Processes, executor, run_all
from nnunet_unc.runtime.processes import ProcessExecutor, WorkersCannotStartError

CASES = [f"c{number}" for number in range(24)]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_as_workers_start(code, folder, monkeypatch):
    """Have each new worker run `code` before it imports anything else."""
    (folder / "sitecustomize.py").write_text(f"import os, sys, time\nif '--pipe' in sys.orig_argv:\n    {code}\n")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def no_idle_workers():
    processes._idle_workers.clear()


@pytest.fixture
def starts(monkeypatch):
    """A list that grows whenever a command asks for processes."""
    counts, start = [], processes.ProcessExecutor.__init__
    monkeypatch.setattr(processes.ProcessExecutor, "__init__", lambda self, n: counts.append(n) or start(self, n))
    return counts


@pytest.mark.slow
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


def test_neither_the_job_nor_the_environment_is_written_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("A_PASSWORD", "open sesame")
    with ProcessExecutor(2) as pool:
        assert run_all(os.getenv, ["A_PASSWORD"], pool) == ["open sesame"]
        assert not list(tmp_path.iterdir())


def test_warnings_and_failures_come_back(caplog):
    def job(case):
        logging.getLogger("nnunet_unc.job").warning("%s is odd.", case)
        if case == "b":
            raise BrokenPipeError("It is broken.")  # not to be taken for the worker's own pipe
        return case.upper()

    with ProcessExecutor(2) as pool:
        a, b, c = (pool.submit(job, case) for case in "abc")
        assert [a.result(), c.result()] == ["A", "C"]
        assert str(b.exception()) == "It is broken."
        assert "in job" in str(b.exception().__cause__)
    assert sorted(caplog.messages) == ["a is odd.", "b is odd.", "c is odd."]


def test_what_cannot_be_pickled_fails_alone(caplog):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    with ProcessExecutor(1) as pool:
        assert isinstance(pool.submit(id, threading.Lock()).exception(), TypeError)
        assert isinstance(pool.submit(lambda: threading.Lock()).exception(), TypeError)
        assert isinstance(pool.submit(Unloadable()).exception(), ValueError)
        assert isinstance(pool.submit(id, Unloadable()).exception(), ValueError)
        assert pool.submit(abs, -1).result() == 1
    assert not caplog.messages


def test_a_worker_loads_a_job_once_and_serves_the_next_executor():
    class Loaded:
        def __reduce__(self):
            return os.urandom, (8,)

    loaded = Loaded()
    with ProcessExecutor(1) as pool:
        [(pid, _)] = set(run_all(lambda _: (os.getpid(), loaded), range(20), pool))
    with ProcessExecutor(1) as pool:
        assert pool.submit(os.getpid).result() == pid


def test_leaving_the_executor_cancels_what_has_not_begun(tmp_path):
    gate = tmp_path / "gate"

    def job():
        while not gate.exists():
            time.sleep(0.01)
        return "done"

    with ProcessExecutor(1) as pool:
        running = pool.submit(job)
        pending = pool.submit(job)
        pending.add_done_callback(lambda _: gate.touch())
        wait_until(running.running)
    assert running.result() == "done"
    assert pending.cancelled()


def test_an_item_whose_worker_is_killed_once_is_run_again(tmp_path, caplog, capfd, no_idle_workers):
    def job(item):
        with (tmp_path / str(item)).open("a") as runs:
            runs.write("x")
        if item == 3 and (tmp_path / "3").read_text() == "x":
            psutil.Process().kill()
        return item

    with ProcessExecutor(2) as pool:
        assert run_all(job, range(12), pool) == list(range(12))
    assert [path.name for path in tmp_path.iterdir() if path.read_text() != "x"] == ["3"]
    [warning] = caplog.messages
    assert "killed, probably for lack of memory" in warning
    assert "-np" in warning
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("die", [lambda: psutil.Process().kill(), os.abort], ids=["killed", "crashed"])
def test_an_item_that_always_kills_its_worker_fails_alone(die, tmp_path, monkeypatch, capfd, no_idle_workers):
    monkeypatch.chdir(tmp_path)  # for a core dump
    with ProcessExecutor(2) as pool:
        futures = [pool.submit(lambda item: die() if item == 3 else item, item) for item in range(12)]
        with pytest.raises(UserError, match=r"killed twice.*memory. Lower -np, and run the command again"):
            futures.pop(3).result()
        assert [future.result() for future in futures] == [0, 1, 2, *range(4, 12)]
    assert capfd.readouterr() == ("", "")


@posix_only
def test_a_worker_that_is_killed_halfway_through_its_answer_is_noticed():
    def job():
        def send_half(pipe, _):
            pipe._send((1000).to_bytes(4, "big") + b"half")
            psutil.Process().kill()

        multiprocessing.connection.Connection._send_bytes = send_half

    with ProcessExecutor(1) as pool, pytest.raises(UserError, match="killed twice"):
        pool.submit(job).result()


def test_a_worker_that_is_killed_while_idle_costs_nothing(caplog):
    with ProcessExecutor(1) as pool:
        for _ in range(processes._MAX_FAILED_STARTS + 1):
            pid = pool.submit(os.getpid).result()
            psutil.Process(pid).kill()
            wait_until(lambda pid=pid: not is_alive(pid))
    assert not caplog.messages


def test_an_idle_worker_ends(caplog):
    def job():
        processes._IDLE_SECONDS = 0
        return os.getpid()

    with ProcessExecutor(1) as pool:
        pid = pool.submit(job).result()
        wait_until(lambda: not is_alive(pid))
        assert pool.submit(job).result() != pid
    assert not caplog.messages


@posix_only
def test_a_worker_that_is_killed_as_it_starts_costs_nothing(tmp_path, monkeypatch, caplog, no_idle_workers):
    mark = str(tmp_path / "killed")
    run_as_workers_start(f"os.path.exists({mark!r}) or (os.mkdir({mark!r}), os._exit(1))", tmp_path, monkeypatch)
    with ProcessExecutor(1) as pool:
        assert run_all(abs, [-1, -2], pool) == [1, 2]
    assert Path(mark).exists()
    assert not caplog.messages


@posix_only
@pytest.mark.parametrize("moment", ["before the imports", "while loading the job"])
def test_workers_that_all_die_as_they_start_are_not_started_for_each_item(
    moment, tmp_path, monkeypatch, no_idle_workers
):
    deaths = tmp_path / "deaths"
    deaths.mkdir()
    die = f"os.mkdir({str(deaths)!r} + '/%d' % os.getpid()); os._exit(1)"

    class Job:
        ballast = bytes(10**7)  # more than a pipe holds

        def __reduce__(self):
            return exec, (f"import os; {die}", {"ballast": self.ballast})

    if moment == "before the imports":
        run_as_workers_start(die, tmp_path, monkeypatch)
    job = Job()
    with ProcessExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(job, item) for item in range(1000)]]
    assert {type(error) for error in errors} == {WorkersCannotStartError}
    assert "Lower -np, and run the command again." in str(errors[-1])
    assert len(list(deaths.iterdir())) < 10


def test_a_memory_error_names_the_remedy():
    with ProcessExecutor(1) as pool, pytest.raises(UserError, match=r"out of memory. Lower -np"):
        pool.submit(bytearray, 2**60).result()


def test_workers_start_without_signal_masks(monkeypatch, no_idle_workers):
    monkeypatch.delattr(signal, "pthread_sigmask", raising=False)  # as on Windows
    monkeypatch.setattr("multiprocessing.resource_tracker._HAVE_SIGMASK", False)
    monkeypatch.setattr("loky.backend.resource_tracker._HAVE_SIGMASK", False)
    with ProcessExecutor(1) as pool:
        assert pool.submit(abs, -1).result() == 1


@posix_only
def test_ctrl_c_while_workers_start_prints_one_line(tmp_path, monkeypatch):
    members = fakes.make_members(tmp_path, {case: fakes.blobs(2, seed=n) for n, case in enumerate(CASES[:4])})
    monkeypatch.chdir(tmp_path)
    hold = "os.mkdir(f'starting{os.getpid()}')\n    while not os.path.exists('gate'): time.sleep(0.01)"
    run_as_workers_start(hold, tmp_path, monkeypatch)
    script = (
        "import signal, sys\n"
        "from nnunet_unc import cli\n"
        "from nnunet_unc.runtime import parallel\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's background job ignores it
        "parallel.MIN_CASES_FOR_PROCESSES = 1\n"
        "sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", script, "combine", "-i", *members, "-o", "out", "-np", "2"]
    command.append("--disable_progress_bar")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("starting*"))) == 2)
            os.killpg(process.pid, signal.SIGINT)
        finally:
            (tmp_path / "gate").touch()
        printed = process.stderr.read()
    assert process.returncode == 130
    assert printed.splitlines()[-1].startswith("Stopped.")
    assert "Traceback" not in printed
    assert "KeyboardInterrupt" not in printed


@pytest.mark.parametrize("kill", ["command", pytest.param("group", marks=posix_only)])
def test_a_killed_command_leaves_no_worker_and_no_file(kill, tmp_path):
    script = (
        "import os, time\n"
        "from nnunet_unc.runtime.parallel import Processes, executor, run_all\n"
        "with executor(Processes(2)) as pool:\n"
        "    run_all(lambda _: (os.write(1, b'%d\\n' % os.getpid()), time.sleep(600)), range(2), pool)"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, start_new_session=True, **pipes) as command:
        workers = [int(command.stdout.readline()) for _ in range(2)]
        if kill == "group":
            os.killpg(command.pid, signal.SIGKILL)
        else:
            command.kill()
        command.wait()
        wait_until(lambda: not any(map(is_alive, workers)))
        assert command.stderr.read() == b""
    assert not list(tmp_path.iterdir())
    assert not list(Path("/dev/shm").glob(f"*loky-{command.pid}-*"))
