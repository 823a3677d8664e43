from support.brokers import broker  # noqa: F401
