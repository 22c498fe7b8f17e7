"""How sure a fit is: covariance, tests, intervals and diagnostics, from sums over the training rows."""
