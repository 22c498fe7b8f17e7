"""Checks and conversions of what users pass, in memory or in batches."""
