"""The strengths of smooth and shrunk terms, by restricted maximum likelihood (REML)."""
