"""vLLM's modules, which are all other names for `jspec` itself."""

import gc
import sys

from jspec.api.absent import missing_module

MODULES = """
    benchmarks.datasets config config.kv_transfer distributed distributed.parallel_state
    engine.arg_utils engine.async_llm_engine engine.llm_engine entrypoints.llm inputs logger
    logprobs lora.request model_executor.model_loader model_executor.model_loader.tensorizer
    outputs platforms sampling_params utils.argparse_utils utils.print_utils
    v1.engine.async_llm v1.metrics.reader v1.sample.logits_processor
    v1.worker.gpu.sample.logits_processor
""".split()


class _Refuser:
    """The last finder, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name.startswith("jspec."):
            raise missing_module(name)


def add_module_names() -> None:
    """So that `from jspec.outputs import ...` finds the name, or its refusal."""
    sys.modules.update({f"jspec.{name}": sys.modules["jspec"] for name in MODULES})
    sys.meta_path.append(_Refuser())


def cleanup_dist_env_and_memory() -> None:
    """Free the memory of each `LLM` that has been deleted."""
    gc.collect()
