"""The results as they are stored, and as they are printed."""

import json
from pathlib import Path
from typing import Any

from jspec.bench.backends import PINNED, PLAIN
from jspec.bench.gpu.cases import ACCEPTED, DRAFTS, NODES, PEER, TOP_K, TOP_P, Sizes
from jspec.utils.console import align
from jspec.utils.errors import SetupError

FORMAT_VERSION = 1
_SHOWN_KERNELS = 8
# On one H100, for Qwen3-8B and Qwen3-30B-A3B: what other engines have published, and the goal.
_TARGETS = {
    "plain": ("147 to 163", "170"),
    "dspark": ("about 670, inferred", "800"),
    "plain, sampled": ("", "0.95x"),
    "dspark, sampled": ("", "0.95x"),
    "fp8": ("177", "250"),
    "int4": ("241, Llama-8B", "330"),
    "16 requests": ("1,745, on other work", "2,200"),
    "64 requests": ("4,315, on other work", "6,000"),
    "256 requests": ("7,719, on other work", "10,500"),
    "prefill": ("about 35,000, inferred", "35,000"),
    "experts": ("276 to 394, a like model", "280"),
    "wide": ("", "within 1.1x"),
    "tree": ("", "within 1.12x"),
}
_RATIOS = {  # Whose rates are divided.
    "plain, sampled": ("plain, sampled", "plain"),
    "dspark, sampled": ("dspark, sampled", "dspark"),
    "wide": ("plain", "wide"),
    "tree": ("chain", "tree"),
}


def blank_results(**known: Any) -> dict[str, Any]:
    tables: dict[str, Any] = {"jspec": {}, PEER: {}, "outcomes": {}, "ready_seconds": {}}
    return {"format_version": FORMAT_VERSION, "shrink": 1, **tables, **known}


def save(results: dict[str, Any], out: Path) -> None:
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    (out / "profile.txt").write_text("\n".join(_profiles(results, None)) + "\n")
    (out / "summary.txt").write_text(format_results(results) + "\n")


def load(out: Path) -> dict[str, Any]:
    """From results.json, or else from the files of `jspec bench` that earlier versions left."""
    files = {name: out / f"{name}.json" for name in ("results", "drafter", "wide")}
    if not (files := {name: file for name, file in files.items() if file.is_file()}):
        raise SetupError(f"{out} holds no results. Give the --out of an earlier run.")
    try:
        stored = {name: json.loads(file.read_text()) for name, file in files.items()}
        if any(part["format_version"] > FORMAT_VERSION for part in stored.values()):
            raise SetupError(f"A later jspec wrote the results in {out}. Upgrade to read them.")
        return stored["results"] if "results" in stored else _from_bench(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"The results in {out} are damaged ({error!r}). Run it again.") from error


def _from_bench(reports: dict[str, Any]) -> dict[str, Any]:
    results = blank_results()
    for step, report in reversed(reports.items()):
        results |= {key: report[key] for key in ("model", "device", "jax", "read_bandwidth")}
        for name, case in (PLAIN, "plain"), (PINNED, "dspark" if step == "drafter" else "wide"):
            rate = report["results"][name]["decode_tokens_per_second"]
            traced = report.get("traces", {}).get(name, {})
            results["jspec"][case] = {"tokens_per_second": rate, **traced}
        if "startup" in report:
            results["startup"] = report["startup"]
    return results


def format_results(results: dict[str, Any]) -> str:
    lines = [
        f"{results['device']}, jax {results['jax']}, with random weights of the shape of "
        f"{Path(results['model']).name}. Acceptance is forced."
    ]
    if "copy_bandwidth" in results:
        copied, multiplied = results["copy_bandwidth"] / 1e9, results["matmul_rate"] / 1e12
        lines.append(f"It copies {copied:,.0f} GB/s, and multiplies at {multiplied:,.2f} TFLOP/s.")
    if "read_bandwidth" in results:
        lines.append(f"It reads {results['read_bandwidth'] / 1e9:,.0f} GB/s.")
    lines += ["The peers' figures and the goals are for Qwen3 on one H100.", "", *_table(results)]
    for turn, start in results.get("startup", {}).get(PINNED, {}).items():
        lines.append(f"The {turn} start waited {start['compile_seconds']:.1f} s for the compiler.")
    lines += _profiles(results, _SHOWN_KERNELS)
    if "attention" in results:
        lines += ["", results["attention"]]
    outcomes = [f"{name}: {outcome}" for name, outcome in results["outcomes"].items()]
    return "\n".join([*lines, "", *outcomes]).strip()


def _labels(results: dict[str, Any]) -> dict[str, str]:
    sizes, sampled = Sizes(results["shrink"]), f"  with top-k {TOP_K} and top-p {TOP_P}"
    return {
        "plain": "one request, plain",
        "plain, sampled": sampled,
        "dspark": f"one request, DSpark, K = {DRAFTS}, forced length {ACCEPTED}",
        "dspark, sampled": sampled,
        "fp8": "one request, fp8",
        "int4": "one request, int4",
        **{name: f"{n} requests of {sizes.context:,} tokens" for name, n in sizes.batches.items()},
        "prefill": f"prefill of {sizes.prefill:,} tokens",
        "experts": f"one request, {Path(results.get('experts', 'with experts')).name}",
        "wide": f"a round over {DRAFTS + 1} positions, against 1",
        "tree": f"a round with a tree of {NODES} nodes, against a chain of {DRAFTS}",
    }


def _table(results: dict[str, Any]) -> list[str]:
    def figure(engine: str, name: str) -> str:
        rates = [results[engine].get(case) for case in _RATIOS.get(name, [name])]
        if None in rates:
            return "" if engine == PEER else "unmeasured"
        rate, *base = (figures["tokens_per_second"] for figures in rates)
        return f"{rate / base[0]:.2f}x" if base else f"{rate:,.0f}"

    rows = [["tokens/s", "peers, as published", "goal", "jspec", PEER, "device idle"]]
    for name, label in _labels(results).items():
        idle = results["jspec"].get(name, {}).get("idle_share")
        measured = figure("jspec", name), figure(PEER, name), "" if idle is None else f"{idle:.1%}"
        rows.append([label, *_TARGETS[name], *measured])
    return [line.rstrip() for line in align(rows)]


def _profiles(results: dict[str, Any], most: int | None) -> list[str]:
    lines = []
    for name, figures in results["jspec"].items():
        if kernels := figures.get("kernels"):
            total = {key: sum(kernel[key] for kernel in kernels) for key in ("count", "seconds")}
            listed: list[dict[str, Any]] = [{"name": "all kernels", **total}, *kernels[:most]]
            rows = [
                [
                    f"  {kernel['name'][:72]}",
                    f"{kernel['count']:,}",
                    f"{kernel['seconds'] * 1e3:,.2f}",
                ]
                for kernel in listed
            ]
            heading = [f"{name}: {figures['traced_tokens']:,} tokens", "launches", "ms"]
            lines += ["", *align([heading, *rows])]
    return lines
