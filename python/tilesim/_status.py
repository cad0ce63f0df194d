"""How the commands end."""

import enum


class Status(enum.IntEnum):
    OK = 0
    KERNEL_FAULT = 1
    BAD_USAGE = 2
    UNSUPPORTED = 3
