from support.brokers import broker  # noqa: F401
from support.cameras import cameras  # noqa: F401
