"""A DSpark drafter that lies within its target's checkpoint, as DeepSeek-V4's does."""

from jspec.convert.drafters.description import DrafterConfig, DrafterFormat
from jspec.convert.repository import Repository

BUILT_IN = "DeepSeek-V4's"


def read_built_in(repository: Repository, least_drafts: int = 0) -> DrafterFormat | None:
    """None if the config describes none. Its block grows to hold `least_drafts`, as in vLLM."""
    config = repository.read_json("config.json") or {}
    if config.get("model_type") != "deepseek_v4" or not config.get("dspark_block_size"):
        return None
    settings = DrafterConfig(repository.name, config)
    size, depth = settings.size("dspark_block_size"), settings.size("n_mtp_layers", 3)
    target_layers = settings.size("num_hidden_layers")
    if not settings.get("dspark_target_layer_ids", list):
        settings.refuse("has no layers in dspark_target_layer_ids", "Correct its config.json")
    kinds = {"layer_types": ["sliding_attention"] * depth, "mlp_layer_types": ["moe"] * depth}
    return DrafterFormat(
        method="dspark",
        layout=BUILT_IN,
        layers=config | kinds | {"num_hidden_layers": depth},
        taps=settings.taps("dspark_target_layer_ids", target_layers),
        draft_vocab_size=settings.size("vocab_size"),
        options={
            "block_size": max(size, least_drafts),
            "mask_token_id": settings.get("dspark_noise_token_id", int),
            "sample_from_anchor": True,
            "markov_rank": settings.size("dspark_markov_rank"),
            "markov_head_type": "vanilla",
            "enable_confidence_head": settings.get("enable_confidence_head", bool, True),
            "confidence_head_with_markov": True,
        },
        num_drafts=size,
        target_size=settings.size("hidden_size"),
        target_layers=target_layers,
    )
