"""`python -m zero_core` is the `plain-zero` command, for launchers that start a module."""

import sys

from ._commands._cli import main

if __name__ == "__main__":
    sys.exit(main())
