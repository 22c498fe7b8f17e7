"""Recover a sparse signal from fewer measurements than it has entries, with four Lp penalties.

Cross-validation picks each penalty's strength. The lower the power, the fewer false non-zeros there are and
the less the true ones are shrunk.
"""

import numpy as np

import fastglm as fg

N_MEASUREMENTS, N_ENTRIES, N_SPIKES = 100, 300, 8

rng = np.random.default_rng(0)
signal = np.zeros(N_ENTRIES)
signal[rng.choice(N_ENTRIES, N_SPIKES, replace=False)] = rng.choice([-1, 1], N_SPIKES) * rng.uniform(
    1, 2, N_SPIKES
)
X = rng.standard_normal((N_MEASUREMENTS, N_ENTRIES))
y = X @ signal + 0.5 * rng.standard_normal(N_MEASUREMENTS)

print("  p     alpha  spikes found  false non-zeros  relative error")
for p in 0, 0.5, 1, 2:
    model = fg.GLMCV(penalty=fg.Lp(p), alphas=20, eps=1e-3 if p <= 1 else None, rule="1se").fit(X, y)
    found, false = np.count_nonzero(model.coef_[signal != 0]), np.count_nonzero(model.coef_[signal == 0])
    error = np.linalg.norm(model.coef_ - signal) / np.linalg.norm(signal)
    print(f"{p:3}  {model.alpha_:8.3g}  {found:7} of {N_SPIKES}  {false:15}  {error:14.3f}")
