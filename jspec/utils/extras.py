"""Optional libraries. One that is missing gets the command that installs it."""

import importlib.util

from jspec.utils.errors import SetupError

# As in pyproject.toml. The packages are named, since jspec itself may not be installed.
EXTRAS = {
    "bench": ("gguf", "matplotlib>=3.7", "torch>=2.6"),
    "cuda": ("jax[cuda13]<0.12.2",),
    "cuda12": ("jax[cuda12]<0.12.2",),
    "datasets": ("datasets>=4",),
    "lm-eval": ("lm-eval>=0.4.13",),
    "notebook": ("ipykernel>=6", "ipywidgets>=7.7", "matplotlib>=3.7"),
    "parquet": ("pyarrow>=15",),
    "ray": ("ray>=2.40",),
    "serve": ("fastapi>=0.115", "uvicorn>=0.30"),
    "tpu": ("jax[tpu]<0.12.2",),
    "tunix": (
        "cloudpickle",
        "einops",
        "google-metrax>=0.2.3",
        "pandas",
        "perfetto",
        "pillow",
        "pydantic",
        "qwix>=0.1.6",
        "sentencepiece",
        "sqlalchemy",
    ),
}
# Tunix asks for an older safetensors than transformers allows, so no extra can name it.
_AFTERWARDS = {"tunix": ' && pip install --no-deps "google-tunix>=0.1.7"'}


def advice(extra: str) -> str:
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return f"Install jspec's {extra} extra: pip install {packages}{_AFTERWARDS.get(extra, '')}"


def require(extra: str, *modules: str, purpose: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SetupError(f"{purpose} needs {' and '.join(missing)}. {advice(extra)}")
