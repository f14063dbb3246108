"""A missing optional library is named, with the extra that pyproject.toml gives it."""

import sys
import tomllib
from pathlib import Path

import pytest

from probkit.core.extras import optional
from probkit.optim.second_order.racing import Race

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


def message(monkeypatch, library, call):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"needs {library}: pip install {library}") as error:
        call()
    return str(error.value)


@pytest.mark.parametrize(
    "library", ["formulaic", "narwhals", "pandas", "matplotlib", "distributed"]
)
def test_the_extra_that_is_named_has_the_library(monkeypatch, library):
    extra = message(monkeypatch, library, lambda: optional(library, "this")).split("'")[1]
    assert library in " ".join(PROJECT["optional-dependencies"][extra])


def test_a_library_with_no_extra_is_named_alone(monkeypatch):
    assert "extra" not in message(monkeypatch, "arviz", lambda: optional("arviz", "this"))


def test_a_plot_names_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "'plot' extra" in message(monkeypatch, "matplotlib", Race({}).plot)
