"""Programs compile in the background, which would slow whatever is timed meanwhile."""

import time

from jspec.llm import LLM, engine_of


def await_compiler(llm: LLM) -> None:
    while engine_of(llm).is_compiling:
        time.sleep(0.05)
