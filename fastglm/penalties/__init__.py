"""Penalties on the coefficients. The intercept is never penalised."""

from fastglm.penalties.bounds import POSITIVE, Bounds
from fastglm.penalties.elastic_net import ElasticNetPenalty
from fastglm.penalties.group import GroupLasso
from fastglm.penalties.lp import Lp
from fastglm.penalties.regularizer import Regularizer

__all__ = ["POSITIVE", "Bounds", "ElasticNetPenalty", "GroupLasso", "Lp", "Regularizer"]
