import signal
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from fastglm import _kernels
from fastglm.solvers import costs, dispatch

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the tests of interrupts would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not here")
    return folder


@pytest.fixture(params=_kernels.SUPPORTED)
def kernels(request, monkeypatch):
    """Run the test on each build of the kernels that this processor supports."""
    build, default = import_module(f"fastglm._kernels.{request.param}"), _kernels.kernels
    for name, module in list(sys.modules.items()):
        if name.startswith("fastglm") and vars(module).get("kernels") is default:
            monkeypatch.setattr(module, "kernels", build)
    return build


@pytest.fixture
def no_small_tables(monkeypatch):
    """Fit a small table as a large one would be."""
    monkeypatch.setattr(costs, "is_small_table", lambda *_: False)


@pytest.fixture
def only_routes(monkeypatch):
    """A function that leaves only the routes that it names."""

    def keep(*names):
        routes = [route for route in dispatch.ROUTES if route.name in names]
        assert len(routes) == len(names)
        monkeypatch.setattr(dispatch, "ROUTES", routes)

    return keep
