"""Solvers for any differentiable loss under a ridge or no penalty."""
