"""The ``rdram`` command."""

import os
import signal
import sys

from ._library import PREFIX


def main() -> None:
    # Python ignores this signal, and a program that it starts would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "rdram", ["rdram", *sys.argv[1:]])


if __name__ == "__main__":
    main()
