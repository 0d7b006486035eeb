"""Small generated bundles, as fixtures."""
