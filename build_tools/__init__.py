"""Helpers of setup.py."""
