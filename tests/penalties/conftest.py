import pytest

from fastglm.solvers import costs


@pytest.fixture(params=["gram", "columns"])
def curvature(request, monkeypatch):
    """Run the test on each form of the quadratic model."""
    if request.param == "columns":
        monkeypatch.setattr(costs, "hessian_fits", lambda *sizes: False)
