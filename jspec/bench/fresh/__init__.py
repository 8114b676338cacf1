"""Measurements that start jspec as users do: in a new process, with an empty compile cache.

Each file is a flag of `jspec bench`, and a key of its JSON. It has the flag's `HELP`; `measure`,
which takes a `Setup` and gives figures; and `lines`, which turns those into text.
"""

from jspec.bench.fresh import cold, command, depth, memory, waits

MEASUREMENTS = {"waits": waits, "cold": cold, "command": command, "memory": memory, "depth": depth}
