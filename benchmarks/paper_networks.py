"""The sections of `python -m benchmarks` on the paper's networks. It takes the same options."""

import sys

if __name__ == "__main__":  # every worker's process imports this module again, and should not import more
    from benchmarks.runner import main

    main(["paper", "loop", *sys.argv[1:]])
