"""The public estimators: they check the input, pick the pieces and keep the result."""
