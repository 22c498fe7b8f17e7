"""The same algorithms in plain NumPy: the oracle for the tests and the baseline for the benchmarks."""

from fastglm.reference.batch import glm as glm
from fastglm.reference.batch import gradient_descent as gradient_descent
from fastglm.reference.batch import least_squares as least_squares
from fastglm.reference.batch import logistic_gradient as logistic_gradient
from fastglm.reference.batch import logistic_regression as logistic_regression
from fastglm.reference.batch import softmax_regression as softmax_regression
from fastglm.reference.bayesian import bayesian_ridge as bayesian_ridge
from fastglm.reference.coordinate_descent import best_subset as best_subset
from fastglm.reference.coordinate_descent import elastic_net as elastic_net
from fastglm.reference.coordinate_descent import elastic_net_path as elastic_net_path
from fastglm.reference.coordinate_descent import leave_one_out_errors as leave_one_out_errors
from fastglm.reference.coordinate_descent import logistic_elastic_net as logistic_elastic_net
from fastglm.reference.crf import crf_loss as crf_loss
from fastglm.reference.crf import forward_backward as forward_backward
from fastglm.reference.crf import viterbi as viterbi
from fastglm.reference.filters import delay_line as delay_line
from fastglm.reference.filters import lms as lms
from fastglm.reference.filters import nlms as nlms
from fastglm.reference.filters import rls as rls
from fastglm.reference.inference import covariance as covariance
from fastglm.reference.inference import leverage as leverage
from fastglm.reference.sgd import logistic_slope as logistic_slope
from fastglm.reference.sgd import softmax_slope as softmax_slope
from fastglm.reference.sgd import squared_slope as squared_slope
from fastglm.reference.sgd import textbook_sgd as textbook_sgd
from fastglm.reference.sgd import unit_free_sgd as unit_free_sgd
