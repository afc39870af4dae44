"""Scores for segmentation, detection and completion."""
