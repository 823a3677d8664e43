"""Errors that a user can act on. The commands print their message and no traceback."""


class FlcsError(Exception):
    """Base of all such errors. The message names the cause and the remedy."""

    exit_code = 1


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
