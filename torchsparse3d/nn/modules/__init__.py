"""Layers: parameters and repr, as thin shells over the functions."""
