"""The loggers. Notes are at INFO, and each decision at DEBUG. None prints without a handler."""

import logging

log = logging.getLogger("autotune")
log.setLevel(logging.DEBUG)
log.addHandler(logging.NullHandler())
log.propagate = False  # or a program that logs only its own warnings would print every decision
activity = log.getChild("activity")  # what the run is doing now, for the live display
converting = activity.getChild("converting")  # the one activity that every command shows
server_output = log.getChild("server")  # a failed server's last lines, for the log file alone
LIVE_ONLY = {"live_only": True}  # the `extra` of an activity that is too frequent for plain lines
