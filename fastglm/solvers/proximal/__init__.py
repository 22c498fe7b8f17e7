"""Proximal Newton over working sets, for penalties that are not a plain ridge and for bounds."""
