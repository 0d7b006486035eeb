"""The default bundle's sections of `python -m benchmarks`, without the peers. It takes the same options."""

import sys

if __name__ == "__main__":  # every worker's process imports this module again, and should not import more
    from benchmarks.runner import main

    main(["default", "efforts", "--contenders", "api", "cli", "--examples", "20", *sys.argv[1:]])
