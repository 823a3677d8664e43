"""Errors that a user can act on. The commands print their message and no traceback."""

from collections.abc import Callable


class FlcsError(Exception):
    """Base of all such errors. The message names the cause and the remedy.

    `parameters` lists the names that stand in backticks in the message, as Python spells them. Each front end
    respells them, so that the library names no command-line flag.
    """

    exit_code = 1

    def __init__(self, message: str = "", *parameters: str) -> None:
        super().__init__(message)
        self.parameters = parameters

    def spelled(self, spell: Callable[[str], str]) -> str:
        """The message, with each parameter's name as `spell` gives it."""
        message = str(self)
        for name in self.parameters:
            message = message.replace(f"`{name}`", spell(name))
        return message


class InputError(FlcsError):
    """An image, folder, option or setting that cannot be used."""


class ModelError(FlcsError):
    """A model or sampler file that is damaged, too new, or not the one that the packets need."""


class PacketError(FlcsError):
    """A packet that is damaged, too new, or past a limit."""


class ChainError(PacketError):
    """A predicted frame whose earlier frames are missing or differ. The next key frame mends it."""


class FrameTooLargeError(FlcsError):
    """A frame that does not fit its byte limit even at the coarsest quantiser."""
