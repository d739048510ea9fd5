"""The package version and import time, which identify the running code."""

import time

VERSION = "0.3.0"
# A source file that changed after this time may differ from the code that is running.
IMPORT_TIME_NS = time.time_ns()
