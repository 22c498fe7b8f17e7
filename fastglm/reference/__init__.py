"""The same algorithms in plain NumPy: the oracle for the tests and the baseline for the benchmarks."""

from fastglm.reference.filters import delay_line as delay_line
from fastglm.reference.filters import lms as lms
from fastglm.reference.filters import nlms as nlms
from fastglm.reference.filters import rls as rls
from fastglm.reference.batch import glm as glm
from fastglm.reference.batch import gradient_descent as gradient_descent
from fastglm.reference.batch import least_squares as least_squares
from fastglm.reference.batch import logistic_gradient as logistic_gradient
from fastglm.reference.batch import logistic_regression as logistic_regression
from fastglm.reference.batch import softmax_regression as softmax_regression
