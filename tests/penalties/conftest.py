import pytest

from fastglm.solvers import costs


@pytest.fixture(params=["small", "gram", "columns"])
def curvature(request, monkeypatch):
    """Run the test on each form of the quadratic model."""
    if request.param != "small":
        request.getfixturevalue("no_small_tables")
    if request.param == "columns":
        monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
