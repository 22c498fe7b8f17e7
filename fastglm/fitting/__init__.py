"""The steps from an estimator's parameters and its training rows to a fitted model."""
