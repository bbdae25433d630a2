"""How the library speaks up: one exception for bad input, and one logger for notices."""

import logging


class RushlightError(Exception):
    """Bad input or a failure that the user can act on. The message is one line that names the cause."""


# A warning is something the user must hear (Python prints it on stderr unless logging is configured).
# An info record is detail for `--verbose`.
log = logging.getLogger("rushlight")
