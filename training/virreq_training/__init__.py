"""Networks and checkpoints. Needs torch."""
