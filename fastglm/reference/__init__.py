"""The same algorithms in plain NumPy: the oracle for the tests and the baseline for the benchmarks."""

from fastglm.reference.filters import delay_line as delay_line
from fastglm.reference.filters import lms as lms
from fastglm.reference.filters import nlms as nlms
from fastglm.reference.filters import rls as rls
