"""Solvers for penalties with kinks or constraints, such as the lasso."""
