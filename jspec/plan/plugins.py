"""JAX drives an accelerator through a plugin, which upgrading JAX alone leaves behind."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from jspec.utils.console import notice
from jspec.utils.errors import SetupError
from jspec.utils.extras import advice
from jspec.utils.shell import kernel_shell

_CUDA = "cuda13", "cuda12"


def check_plugin(accelerator: str) -> None:
    """Before JAX starts on it, where it would fail with a message that names no remedy."""
    if accelerator == "cuda":
        _check_cuda()
    else:
        _check_tpu()


def advise(accelerator: str) -> str:
    """For an accelerator that JAX has not found."""
    if accelerator == "tpu":
        return _and_restart(advice("tpu"))
    if plugins := _cuda_plugins():
        return (
            f"Its plugin for {next(iter(plugins))} did not start. Check that nvidia-smi shows that "
            "version of CUDA, or a later one."
        )
    return _and_restart(f"{advice('cuda')} (or cuda12, if nvidia-smi shows CUDA 12)")


def _check_cuda() -> None:
    """jaxlib takes only a plugin of its own version. A stale one spoils a good one beside it."""
    plugins, jaxlib = _cuda_plugins(), Version(metadata.version("jaxlib"))
    if not (stale := [cuda for cuda in plugins if plugins[cuda].release != jaxlib.release]):
        return
    kept = min(plugins, key=stale.__contains__)
    commands = [f"pip uninstall -y jax-{c}-plugin jax-{c}-pjrt" for c in plugins if c != kept]
    commands += [_install(kept)] * (kept in stale)
    raise SetupError(
        f"jax-{stale[0]}-plugin {plugins[stale[0]]} does not match jaxlib {jaxlib}, so the GPU "
        f"cannot be used. {_and_restart('Run: ' + ' && '.join(commands))}"
    )


def _check_tpu() -> None:
    """libtpu may be newer than JAX asks for, and a little older."""
    needs = map(Requirement, metadata.requires("jax") or ())
    specifier = next(iter(next(need for need in needs if need.name == "libtpu").specifier))
    if (found := _version("libtpu")) and found < Version(specifier.version.removesuffix(".*")):
        notice(
            f"libtpu {found} is older than the {specifier.version} that this JAX was made for, and "
            f"may not run its programs. {_and_restart('Run: ' + _install('tpu'))}"
        )


def _cuda_plugins() -> dict[str, Version]:
    return {cuda: version for cuda in _CUDA if (version := _version(f"jax-{cuda}-plugin"))}


def _version(package: str) -> Version | None:
    return next((Version(found.version) for found in metadata.distributions(name=package)), None)


def _install(extra: str) -> str:
    return f'pip install "jax[{extra}]=={metadata.version("jax")}"'


def _and_restart(remedy: str) -> str:
    return f"{remedy}\nThen restart the notebook's session." if kernel_shell() else remedy
