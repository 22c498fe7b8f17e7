"""Choosing among penalties, and judging models, on rows that were held out."""
