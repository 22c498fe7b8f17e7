"""The design matrix: how X is read, named and stored."""
