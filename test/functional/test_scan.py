import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import rlcore
from rlcore.functional import scan as scans
from rlcore.objectives.value.functional import generalized_advantage_estimate


def loop(x, a, cut):
    y = x.clone()
    for t in reversed(range(x.shape[1] - 1)):
        y[:, t] = torch.where(cut[:, t], x[:, t], x[:, t] + a[:, t] * y[:, t + 1])
    return y


@pytest.mark.parametrize("scan", [scans.scan, scans.scan_by_doubling])
@given(
    rows=st.integers(1, 4),
    steps=st.sampled_from([1, 2, 3, 4, 5, 17, 700, 2051]),
    width=st.sampled_from([1, 2, 3, 7, 8, 13]),
    density=st.sampled_from([0.0, 0.02, 0.5]),
    spoiled=st.booleans(),
)
def test_equals_a_loop_and_keeps_a_nan_on_its_side(scan, rows, steps, width, density, spoiled):
    x, a = (
        torch.randn(rows, steps, width, dtype=torch.float64),
        torch.rand(rows, steps, width, dtype=torch.float64),
    )
    cut = torch.rand(x.shape) < density
    if spoiled:
        x[-1, steps // 2, 0] = torch.nan
    assert_close(scan(x, a * 0.2 + 0.8, cut, 1), loop(x, a * 0.2 + 0.8, cut), rtol=1e-10, atol=1e-10, equal_nan=True)


def test_first_and_second_derivatives():
    x, a = (torch.rand(2, 6, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    cut = torch.rand(2, 6, 2) < 0.3
    assert torch.autograd.gradcheck(lambda x, a: scans.scan(x, a, cut, 1), (x, a))
    assert torch.autograd.gradgradcheck(lambda x, a: scans.scan(x, a, cut, 1), (x, a))
    assert_close(torch.vmap(lambda x, a, cut: scans.scan(x, a, cut, 0))(x, a, cut), loop(x, a, cut))


def large_gae(_=None):
    ones, never = torch.ones(600, 1000, 1), torch.zeros(600, 1000, 1, dtype=torch.bool)
    return generalized_advantage_estimate(0.5, 1.0, ones * 0, ones * 0, ones, never)[0][:, 0].unique().tolist()


def test_two_threads_and_a_fork():
    torch.set_num_threads(2)
    try:
        assert large_gae() == [2.0]
    finally:
        torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(large_gae).get(60) == [2.0]


def test_import_is_silent_and_the_kernel_compiles_from_a_read_only_install(tmp_path):
    package = tmp_path / "site" / "rlcore"
    shutil.copytree(Path(rlcore.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops even root from writing there.
    (package / "functional" / "__pycache__").touch(), (tmp_path / "home").touch(), (tmp_path / "tmp").mkdir()
    program = (
        "import sys, torch, rlcore; assert 'numba' not in sys.modules\n"
        "from rlcore.objectives.value.functional import reward2go\n"
        "assert reward2go(torch.ones(2, 1), torch.zeros(2, 1), 0.5)[0] == 1.5\n"
        "from rlcore.functional import kernel; print(len(kernel._scan.stats.cache_hits), end='')"
    )
    places = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp"}
    environment = {**os.environ, **{name: str(path) for name, path in places.items()}}
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("0", "")


def test_a_damaged_cache_file_is_named(tmp_path):
    program = "import torch\nfrom rlcore.objectives.value.functional import *\n"
    program += "reward2go(torch.ones(2, 1), torch.zeros(2, 1), 0.5)"
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    (data,) = tmp_path.rglob("kernel._scan-*.nbc")
    data.write_bytes(data.read_bytes()[:100])
    said = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stderr
    assert f"Delete {data}," in said
