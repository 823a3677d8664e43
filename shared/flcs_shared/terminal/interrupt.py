"""Ctrl-C ends a program with code 130, also while it loads. This is imported first, so it stays light."""

import sys
from importlib import import_module

INTERRUPTED = 130


def start(cli: str) -> None:
    """Import the module `cli` and run its `main`, as the whole of this process."""
    try:
        import_module(cli).main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
