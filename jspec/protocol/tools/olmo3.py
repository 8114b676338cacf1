"""<function_calls>f(n=3)</function_calls>, a call to a line. The Python is parsed, never run."""

import ast
import json
import re

from jspec.protocol.tools.base import DECODER, Format, Schemas, ToolCall

_OPEN, _CLOSE = "<function_calls>", "</function_calls>"
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_BODY = re.compile(rf"""{_OPEN}((?:{_STRING}|[^"'<])*+){_CLOSE}""", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None}


class _JSONWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (body := _BODY.match(text, at)):
        raise ValueError
    try:
        return list(map(_call, ast.parse(body[1].strip()).body)), body.end()
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError from error


def _call(line: ast.stmt) -> ToolCall:
    match line:
        case ast.Expr(ast.Call(function, [], keywords)) if all(k.arg for k in keywords):
            given = {k.arg: ast.literal_eval(_JSONWords().visit(k.value)) for k in keywords}
            return ToolCall(ast.unparse(function), DECODER.decode(json.dumps(given)))
    raise ValueError


FORMAT = Format((_OPEN,), read, re.compile(rf"{_OPEN}\s*[\w.]+\("), (_CLOSE,))
