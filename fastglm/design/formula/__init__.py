"""Formulas: their text, the terms that it names, and the columns that those make."""
