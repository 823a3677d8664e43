"""Ctrl-C ends a program with code 130 and no traceback, wherever it lands.

This is imported before anything else, so it must stay light.
"""

import signal
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType

INTERRUPTED = 130


def start(cli: str) -> None:
    """Import the module `cli` and run its `main`, as the whole of this process."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # a shell's background job
        import_module(cli).main()
        return
    presses = 0

    def on_press(_number: int, frame: FrameType | None) -> None:
        nonlocal presses
        presses += 1
        if presses > 1 or not (importer := _importer(frame)):
            raise KeyboardInterrupt
        _interrupt_on_return_to(importer)

    def on_unraisable(event: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finaliser or a callback from C."""
        if issubclass(event.exc_type, KeyboardInterrupt) and (caller := sys._getframe().f_back):
            _interrupt_on_return_to(caller)
        elif not presses:
            sys.__unraisablehook__(event)

    sys.unraisablehook = on_unraisable
    try:
        try:
            signal.signal(signal.SIGINT, on_press)
            import_module(cli).main()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Unloading torch takes a moment too.
    except (KeyboardInterrupt, Exception):  # A library may turn the interruption into an error of its own.
        if not presses:
            raise
        sys.exit(INTERRUPTED)


def _importer(frame: FrameType | None) -> FrameType | None:
    """Our innermost frame, if it is waiting for an import.

    Half-way through loading, compiled libraries abort on a KeyboardInterrupt, print it or swallow it.
    """
    importing = False
    while frame and not frame.f_globals.get("__name__", "").startswith("flcs_"):
        importing = importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return frame if importing else None


def _interrupt_on_return_to(frame: FrameType) -> None:
    def interrupt(*_: object) -> Callable[..., None]:
        raise KeyboardInterrupt

    frame.f_trace = interrupt
    sys.settrace(lambda *_: None)  # Without one for the thread, a frame's own is never called.
