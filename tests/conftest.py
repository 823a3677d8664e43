import signal

from support.brokers import broker  # noqa: F401
from support.cameras import cameras  # noqa: F401

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
