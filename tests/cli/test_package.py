"""The built wheel, installed outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import fakes
import training

import nnunet_unc

ROOT = Path(__file__).parents[2]
STOCK = """
import sys, training, nnunet_unc
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
assert nnunet_unc.__file__.startswith(sys.prefix)
assert find("nnUNetTrainerMine").__name__ == "nnUNetTrainerMine"
training.train("nnUNetTrainerCheckpointSampling", "tiny")
training.stock_predict("-i", "images", "-o", "out", "-d", 1, "-c", "tiny", "-f", 0, "--disable_tta",
                       "-tr", "nnUNetTrainerCheckpointSampling", "-chk", "checkpoint_epoch_0004.pth")
from nnunet_unc.cli import main
assert main(["review", "-i", sys.argv[1] + "/result", "--images", sys.argv[1] + "/images", "-o", "review"]) == 0
"""


def test_stock_commands_find_the_trainers_and_uninstalling_leaves_nothing(tmp_path, monkeypatch):
    for name, value in training.prepare(tmp_path).items():
        monkeypatch.setenv(name, value)
    nnunet_unc.configure(1, "net", "tiny", {**training.TINY, "snapshots": 2})
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/mine.py").write_text(
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import *\nclass nnUNetTrainerMine(nnUNetTrainer): ..."
    )
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "env", "platbase": tmp_path / "env"})
    python, site = Path(paths["scripts"], Path(sys.executable).name), Path(paths["purelib"])
    (site / "dependencies.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT / 'tests'}\n")
    before = fakes.contents(site)

    def run(*command, **variables):
        environment = {k: v for k, v in os.environ.items() if k not in ("nnUNet_extTrainer", "PYTHONPATH")} | variables
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-deps", "--no-index", "--ignore-installed", *tmp_path.glob("*.whl"))
    show = [python, "-c", "import os; print(os.environ.get('nnUNet_extTrainer'))"]
    assert Path(run(*show)) == site / "nnunet_unc/trainers/discovery"
    run(python, "-c", STOCK, ROOT / "tests/stored/format1", nnUNet_extTrainer=str(tmp_path / "mine"))
    assert (tmp_path / "out/case0.nii.gz").is_file()
    run(*pip, "uninstall", "-y", "nnunet-unc")
    assert run(*show) == "None" and fakes.contents(site) == before


def test_help_imports_nothing_heavy():
    code = "import sys, nnunet_unc.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "nnunet_unc.cli.explain" in loaded and not {"numpy", "torch", "pandas", "pydantic", "rich"} & set(loaded)


def test_every_public_name_is_there():
    assert all(getattr(nnunet_unc, name).__doc__ for name in nnunet_unc.__all__)
