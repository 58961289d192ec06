"""Several devices, several parts, and a real Dask scheduler on loopback."""

import os
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import fakes
import pytest

import nnunet_unc
from nnunet_unc.errors import UserError
from nnunet_unc.runtime.cluster import ClusterExecutor, _with_explained_error

distributed = pytest.importorskip("distributed")
CASES = [f"c{number}" for number in range(8)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    import torch

    root = tmp_path_factory.mktemp("cluster")
    torch.set_num_threads(1)  # as in the workers, so that sums are split alike
    model = fakes.make_model(root / "model", snapshots=3, drift=0.0003)
    nnunet_unc.predict(
        nnunet_unc.Ensemble(model, fast=True, device="cpu"), fakes.make_images(root / "in", CASES), root / "alone"
    )
    return root


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, and its two workers' processes."""
    elsewhere = tmp_path_factory.mktemp("workers")
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
    ) as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--host", "127.0.0.1"]
        command += ["--no-nanny", "--no-dashboard", "--nthreads", "2", "--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen(command, cwd=elsewhere, stderr=subprocess.DEVNULL) for _ in "12"]
        try:
            local.wait_for_workers(2, timeout=120)
            yield local.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.slow
def test_a_killed_worker_changes_nothing(root, cluster, cli, monkeypatch):
    address, workers = cluster
    monkeypatch.chdir(root)

    def kill_one_midway():
        deadline = time.monotonic() + 300
        while len(done := list(root.glob("shared/members/*.json"))) < 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        workers[0].kill()
        return len(done)

    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_one_midway)
        cli("predict", "-m", "model", "-i", "in", "-o", "shared", "--fast", "-device", "cpu", "--scheduler", address)
    assert 0 < killed.result() < len(CASES)
    assert fakes.contents(root / "shared") == fakes.contents(root / "alone")


@pytest.mark.slow
def test_the_later_commands_equal_local_runs(cluster, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = [
        m.name for m in fakes.make_members(tmp_path, {case: fakes.blobs(2, seed=n) for n, case in enumerate(CASES)})
    ]
    fakes.make_images(tmp_path / "in", CASES, shape=(10, 24, 22))
    for side, flags in (("local", []), ("shared", ["--scheduler", cluster[0]])):
        cli("combine", "-i", *members, "-o", f"{side}/out", *flags)
        cli("report", "-i", f"{side}/out", "--reference", "m0", "-o", f"{side}/report", *flags)
        cli("review", "-i", f"{side}/out", "--images", "in", "-o", f"{side}/review", *flags)
        explain = ["explain", "--train", f"{side}/out", "--images", "in", "--atlas", "none", "--scale", "case"]
        assert "features are in" in cli(*explain, "-o", f"{side}/explain", *flags, status=2)
    on_cluster = fakes.contents(tmp_path / "shared")
    on_cluster["report/report.html"] = on_cluster["report/report.html"].replace(b"-i shared/", b"-i local/")
    assert on_cluster == fakes.contents(tmp_path / "local")

    (tmp_path / "in/c3_0000.nii.gz").write_bytes(b"no image")
    failed = cli("review", "-i", "local/out", "--images", "in", "-o", "r", "--scheduler", cluster[0], status=1)
    assert "c3: Cannot read" in failed


def test_a_worker_unpacks_a_job_once(cluster):
    from nnunet_unc.runtime.parallel import executor, run_all

    class Loaded:
        def __reduce__(self):
            return os.urandom, (8,)

    loaded = Loaded()
    with executor(0, cluster[0]) as pool:
        seen = set(run_all(lambda _: (os.getpid(), loaded), range(20), pool))
    assert len(seen) == len({pid for pid, _ in seen}) and os.getpid() not in dict(seen)


def test_a_worker_loads_an_ensemble_once_for_all_jobs(root, cluster):
    from nnunet_unc.runtime.parallel import executor, run_all

    ensemble = nnunet_unc.Ensemble(root / "model", device="cpu")

    def job(_):
        return os.getpid(), vars(ensemble).setdefault("mark", os.urandom(8))

    with executor(0, cluster[0]) as pool:
        first, second = (dict(run_all(job, range(20), pool)) for _ in "12")
    both = first.keys() & second.keys()
    assert both and all(first[pid] == second[pid] for pid in both)


def test_work_that_kills_every_worker_is_explained():
    def job(item):
        if item == "fatal":
            os._exit(1)
        if item == "large":
            raise MemoryError
        return item

    scheduler = {"dashboard": False, "allowed_failures": 0}
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, scheduler_kwargs=scheduler, **addresses) as local,
        ClusterExecutor(local.scheduler_address) as pool,
    ):
        with pytest.raises(UserError, match=r"was killed, probably for lack of memory.*more memory.*again"):
            pool.submit(job, "fatal").result()
        with pytest.raises(UserError, match=r"ran out of memory.*more memory.*again"):
            pool.submit(job, "large").result()
        assert pool.submit(job, "small").result() == "small"


def test_cancelling_passes_between_a_future_and_its_task(caplog):
    task = Future()
    assert _with_explained_error(task).cancel()
    assert task.cancelled()
    task = Future()
    future = _with_explained_error(task)
    task.cancel()
    assert future.cancelled()
    assert not caplog.records  # an error in a callback is only logged


def test_a_wrong_address_is_named(root, tmp_path, cli):
    review = ["review", "-i", root / "alone", "--images", root / "in", "-o", tmp_path / "review"]
    cli(*review)
    assert "No Dask scheduler answers at nonsense://x" in cli(*review, "--scheduler", "nonsense://x", status=2)
    assert (tmp_path / "review/review.html").is_file()


def test_several_devices_share_the_cases(root, tmp_path, cli, monkeypatch):
    used, run = set(), nnunet_unc.Ensemble.run
    monkeypatch.setattr(nnunet_unc.Ensemble, "run", lambda self, *a, **k: used.add(self) or run(self, *a, **k))
    cli("predict", "-m", root / "model", "-i", root / "in", "-o", tmp_path, "--fast", "-device", "cpu", "cpu")
    assert len(used) == 2 and fakes.contents(tmp_path) == fakes.contents(root / "alone")


@pytest.mark.slow
def test_parts_that_run_at_once_end_with_complete_tables(root, tmp_path):
    command = [sys.executable, "-m", "nnunet_unc", "predict", "-m", root / "model", "-i", root / "in", "-o", tmp_path]
    command += ["--fast", "-device", "cpu", "-num_parts", "2", "-part_id"]
    parts = [subprocess.Popen([*command, part]) for part in "01"]
    assert [part.wait() for part in parts] == [0, 0]
    assert fakes.contents(tmp_path) == fakes.contents(root / "alone")
