"""vLLM's `/tokenize` and `/detokenize`."""

import sys
from typing import Any

from jspec.api.config.options import Keys
from jspec.loader.tokenizer import Tokenizer
from jspec.plan import Plan
from jspec.protocol.dialect import Dialect
from jspec.protocol.logprobs import Json
from jspec.protocol.requests import checked, template_options
from jspec.text.prompts import PromptReader
from jspec.utils.errors import RequestError

TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
MAX_TEXT_BYTES = 2**22
"""Of a body. A text may be longer than the context, since that is what a client wants to know."""

_COMMON = {"model": str, "add_special_tokens": bool, "return_token_strs": bool}
_CHAT: dict[str, Any] = {
    "messages": list,
    "tools": list,
    "chat_template_kwargs": dict,
    "reasoning_effort": str,
}
_CHAT |= {"add_generation_prompt": bool, "continue_final_message": bool}


def tokenize(body: Any, plan: Plan, dialect: Dialect) -> Json:
    """The tokens that a completion or a chat with this body would start from."""
    tokenizer, is_chat = _tokenizer(plan), isinstance(body, dict) and "messages" in body
    reader = PromptReader(tokenizer, sys.maxsize, plan.config.chat_template_content_format)
    if is_chat:
        body = _checked(TOKENIZE, body, _COMMON | _CHAT, "messages")
        prompt = reader.chat(body["messages"], **template_options(body, dialect))
    else:
        body = _checked(TOKENIZE, body, _COMMON | {"prompt": str}, "prompt")
        special = body.get("add_special_tokens", True)
        prompt = reader.completion(body["prompt"], add_special_tokens=special)
    named = body.get("return_token_strs")
    return {
        "count": len(prompt.tokens),
        "max_model_len": plan.memory.max_model_len,
        "tokens": prompt.tokens,
        "token_strs": tokenizer.convert_ids_to_tokens(prompt.tokens) if named else None,
    }


def detokenize(body: Any, plan: Plan, dialect: Dialect) -> Json:
    tokens = _checked(DETOKENIZE, body, {"model": str, "tokens": list}, "tokens")["tokens"]
    vocab = plan.target.vocab_size
    if not all(type(token) is int and 0 <= token < vocab for token in tokens):
        raise RequestError(f"tokens must be this model's ids, 0 to {vocab - 1}.")
    return {"prompt": _tokenizer(plan).decode(tokens)}


def _checked(route: str, body: Any, types: dict[str, Any], needed: str) -> Json:
    return checked(
        body, Keys(route, frozenset(types), unsupported={"chat_template": ()}), types, needed
    )


def _tokenizer(plan: Plan) -> Tokenizer:
    if plan.text.tokenizer is None:
        raise RequestError("This server has no tokenizer. Start it without --skip-tokenizer-init.")
    return plan.text.tokenizer
