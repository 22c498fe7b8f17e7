"""The algorithms. They see a problem, never a storage format."""
