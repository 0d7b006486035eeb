"""Checkpoints and public weights to bundles. Needs torch."""
