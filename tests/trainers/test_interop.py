"""The real TRL and OpenEnv, each installed by our extra in an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from scipy.stats import fisher_exact

from pytest_benchflow.core.cache import cache_dir
from tests.trainers.support import stored_results

pytestmark = [pytest.mark.interop, pytest.mark.timeout(3600), pytest.mark.usefixtures("local_backend")]
ROOT = Path(__file__).parents[2]
ENV = {
    **os.environ,
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "0",
}


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, words)], check=True)


def with_extra(folder, extra):
    python = folder / "bin/python"
    uv("pip", "install", "-p", python, "-r", ROOT / "pyproject.toml", "--extra", extra, "pytest-timeout")
    return python


@pytest.fixture(scope="module")
def trl_python():
    """conda-forge's PyTorch is for the CPU, where PyPI's brings gigabytes of CUDA."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    folder = cache_dir("interop", "trl") / "env"
    if not (folder / "bin/python").exists():
        packages = ["python=3.12", "pytorch-cpu"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True
        )
    return with_extra(folder, "trl")


@pytest.fixture(scope="module")
def openenv_python():
    folder = cache_dir("interop", "openenv") / "env"
    uv("venv", "--allow-existing", "-p", sys.executable, folder)
    return with_extra(folder, "openenv")


def passes(python, name, folder):
    """Whether the tests in a file beside this one pass under another Python, which lacks the dev extra."""
    alone = ["--noconftest", "-c", os.devnull, f"--rootdir={ROOT}", "-pno:cacheprovider", "--timeout=900"]
    command = [python, "-m", "pytest", *alone, f"--basetemp={folder}/tests", Path(__file__).with_name(name)]
    return subprocess.run(command, cwd=folder, env=ENV).returncode == 0


def test_grpo_raises_the_reward(trl_python, tmp_path):
    subprocess.run([trl_python, ROOT / "example_training/train.py"], cwd=tmp_path, env=ENV, check=True)
    (job,) = tmp_path.glob("jobs/[!.]*")
    results = stored_results(job)
    assert Counter(each["policy_step"] for each in results) == dict.fromkeys(range(12), 32)
    assert {(each["sandbox"], each["reward"]) for each in results} == {("local", 0), ("local", 1)}

    def rewards_at(*steps):
        return [each["reward"] for each in results if each["policy_step"] in steps]

    log = json.loads((tmp_path / "trained/trainer_state.json").read_text())["log_history"]
    curve = [fmean(rewards_at(step)) for step in range(12)]
    assert [entry["reward"] for entry in log if "reward" in entry] == pytest.approx(curve)
    first, last = rewards_at(0, 1), rewards_at(10, 11)
    table = [[each.count(1), each.count(0)] for each in (last, first)]
    assert fmean(last) > fmean(first) + 0.3, curve
    assert fisher_exact(table, alternative="greater").pvalue < 1e-4, curve


def test_trl_masks_faults_and_keeps_one_job(trl_python, tmp_path):
    assert passes(trl_python, "with_trl.py", tmp_path)


def test_openenvs_client_plays_the_served_tasks(openenv_python, tmp_path):
    assert passes(openenv_python, "with_openenv.py", tmp_path)
