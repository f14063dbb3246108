"""Every test that takes `device` runs on the stand-in, and under `-m gpu` on real hardware."""

import shutil
import sys

import pytest

import probkit as pk
from tests.cuda import standin


@pytest.fixture
def activity(monkeypatch):
    """Puts the stand-in in CuPy's place, and gives its counts."""
    if not shutil.which("g++") or sys.platform != "linux":
        pytest.skip("the shim needs g++ on Linux")
    for name, module in standin.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(standin, "activity", standin.Activity())
    return standin.activity


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """The stand-in's second GPU, which shows a failure to select it; or the first real one."""
    if request.param == "stand-in":
        request.getfixturevalue("activity")
        return "cuda:1"
    if len(pk.devices()) == 1:
        pytest.skip("there is no GPU")
    return "cuda:0"
