"""Solvers for a squared loss under a ridge or no penalty."""
