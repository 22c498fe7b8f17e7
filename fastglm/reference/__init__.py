"""The same algorithms in plain NumPy: the oracle for the tests and the baseline for the benchmarks."""
