"""Train by SGD and to the optimum, and cancel noise with LMS, each beside the plain NumPy reference."""

from time import perf_counter

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import fastglm as fg
from fastglm import reference

rng = np.random.default_rng(0)
REFERENCE_ROWS = 50_000  # a Python loop over single rows is slow, so it gets no more than these


def timed(job, *arguments):
    start = perf_counter()
    return job(*arguments), perf_counter() - start


def report(name, quality, n_rows, seconds):
    print(f"  {name:38}{quality:>16}{n_rows / seconds:16,.0f} rows/s")


def classify(title, X, y, epochs):
    print(title)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)

    def accuracy(coef, intercept):
        return f"accuracy {np.mean((X_test @ np.ravel(coef) + intercept > 0) == y_test):.3f}"

    model, seconds = timed(fg.SGDClassifier(max_iter=epochs, tol=None, random_state=0).fit, X, y)
    report("SGDClassifier", accuracy(model.coef_, model.intercept_), epochs * len(y), seconds)
    few, labels = X[:REFERENCE_ROWS], y[:REFERENCE_ROWS]
    result, seconds = timed(reference.unit_free_sgd, few, labels, reference.logistic_slope, 0, 1e-4, epochs)
    report(f"  in NumPy, on {len(few):,} rows", accuracy(*result), epochs * len(few), seconds)

    model, seconds = timed(fg.LogisticRegression().fit, X, y)
    report("LogisticRegression", accuracy(model.coef_, model.intercept_), len(y), seconds)
    result, seconds = timed(reference.logistic_regression, X, y)
    report("  in NumPy", accuracy(*result), len(y), seconds)


def cancel_noise(n_samples=1_000_000, n_taps=32, step_size=0.001):
    """A microphone hears a tone, and noise that has crossed a room. A second one hears the noise alone."""
    print(f"A tone in noise: {n_samples:,} samples, {n_taps} taps")
    tone, noise = 0.3 * np.sin(0.05 * np.arange(n_samples)), rng.standard_normal(n_samples)
    heard = tone + np.convolve(noise, rng.standard_normal(n_taps) * 0.8 ** np.arange(n_taps))[:n_samples]

    def reduction(cleaned):
        late = slice(len(cleaned) // 2, len(cleaned))
        return f"noise {10 * np.log10(np.var(cleaned[late] - tone[late]) / np.var(heard - tone)):.0f} dB"

    (_, cleaned), seconds = timed(fg.LMS(n_taps, step_size).adapt, noise, heard)
    report("LMS", reduction(cleaned), n_samples, seconds)
    rows = reference.delay_line(noise[:REFERENCE_ROWS], n_taps)
    (_, cleaned), seconds = timed(reference.lms, rows, heard[:REFERENCE_ROWS], step_size)
    report(f"  in NumPy, on {len(rows):,} samples", reduction(cleaned), len(rows), seconds)


print("fastglm on {instruction_set}, with {threads} threads".format(**fg.build_info()))
classify("Breast cancer: 569 rows, 30 columns in raw units", *load_breast_cancer(return_X_y=True), epochs=20)

X = rng.standard_normal((1_250_000, 20))
y = (X @ rng.standard_normal(20) + rng.logistic(size=len(X)) > 0).astype(int)
classify("Generated: 1,000,000 training rows, 20 columns", X, y, epochs=1)
cancel_noise()
