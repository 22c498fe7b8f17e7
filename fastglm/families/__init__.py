"""Families, links, and the loss that a pair of them makes."""

from fastglm.families.base import Family, Terms
from fastglm.families.exponential import Binomial, NegativeBinomial, Tweedie
from fastglm.families.huber import Huber
from fastglm.families.links import LINKS
from fastglm.families.loss import FAMILIES, Loss
from fastglm.families.softmax import Softmax

__all__ = [
    "FAMILIES",
    "LINKS",
    "Binomial",
    "Family",
    "Huber",
    "Loss",
    "NegativeBinomial",
    "Softmax",
    "Terms",
    "Tweedie",
]
