"""Readers, data sets, augmentation and synthetic scenes."""
