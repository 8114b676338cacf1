"""The drafting methods, by the names that `speculative_config` gives them."""

AUTO = "auto"
"""In place of a model: jspec chooses the drafter."""
LOOKUPS = ("ngram", "suffix")
LEARNED = {
    "eagle": "jspec.drafters.eagle:Eagle",
    "eagle3": "jspec.drafters.eagle3:Eagle3",
    "dflash": "jspec.drafters.dflash:DFlash",
    "dflash2": "jspec.drafters.dflash2:DFlash2",
    "dspark": "jspec.drafters.dspark:DSpark",
    "medusa": "jspec.drafters.medusa:Medusa",
}
"""Those with checkpoints of their own, which a file in `convert/drafters` describes."""
