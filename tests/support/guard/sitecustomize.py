"""On PYTHONPATH, this keeps a process to loopback."""

import os
import sys

LOOPBACK = (None, "", "127.0.0.1", "::1", "localhost")


class OutsideHost(BaseException):
    """Not an Exception, which a client might swallow or retry."""


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if os.environ.get("LOOPBACK_ONLY") and host not in LOOPBACK:
        raise OutsideHost(f"a test tried to reach {host}")


sys.addaudithook(refuse_other_hosts)
