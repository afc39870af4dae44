"""Runs sparse layers as programs in the native executor. See docs/architecture.md."""
