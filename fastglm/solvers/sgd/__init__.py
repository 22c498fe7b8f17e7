"""Stochastic gradient descent: its state, one chunk of a stream, and epochs."""
