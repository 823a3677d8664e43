import signal

import pytest

from support.brokers import broker  # noqa: F401
from support.cameras import cameras  # noqa: F401

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot pass on a log that names a file in bytes that are not UTF-8."""
    report = yield
    report.sections = [(name, text.encode(errors="replace").decode()) for name, text in report.sections]
    return report
