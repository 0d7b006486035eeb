"""Fits the default families' constants. They weigh cues, not words, so they hold for any vocabulary."""
