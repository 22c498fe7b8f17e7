"""How far coefficients are from an optimum, in NumPy and SciPy alone.

From the answer under test, the checker takes Newton steps of its own. So it blames a fit only when it has
found a point with a lower objective.
"""
