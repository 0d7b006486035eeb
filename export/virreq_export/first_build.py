"""The process that `virreq_sdk.default_bundle` starts: `python -m virreq_export.first_build FOLDER`."""

import os
import sys
import threading
from contextlib import redirect_stdout

from virreq_sdk.errors import VirreqError
from virreq_sdk.progress import steps


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, however it ends
    os._exit(1)


def main(folder: str) -> int:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        with redirect_stdout(sys.stderr), steps() as report:
            report("Starting PyTorch")
            from virreq_export import default
            from virreq_export.writer import write_bundle

            write_bundle(folder, default.type1_source, default.type2_source, report)
    except (VirreqError, OSError) as error:
        print(error)
        return 1
    except KeyboardInterrupt:
        print("it was interrupted")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
