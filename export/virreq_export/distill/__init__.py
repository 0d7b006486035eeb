"""From photographs to a fast bundle: a teacher labels them, and the small networks learn from that."""
