"""Check first, load later: configs, tokenizers and file headers decide all but the values."""

from jspec.plan.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
