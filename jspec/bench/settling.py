"""Programs compile in the background, which would slow whatever is timed meanwhile."""

import time

from jspec.llm import LLM, engine_of


def await_compiler(llm: LLM) -> bool:
    """Whether there was anything to wait for."""
    was_busy = engine_of(llm).is_compiling
    while engine_of(llm).is_compiling:
        time.sleep(0.05)
    return was_busy
