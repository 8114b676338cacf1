"""`jspec bench`: jspec and its peers, timed in turns on one machine."""
