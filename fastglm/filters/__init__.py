"""Adaptive filters: LMS, normalised LMS and recursive least squares."""
