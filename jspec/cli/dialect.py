"""The flags that choose a chat template's variables and the parsers of answers."""

from jspec.cli.flags import Parser, json_object
from jspec.protocol.output_parser import REASONING_PARSERS
from jspec.protocol.tools import FORMATS


def add_dialect_flags(parser: Parser) -> None:
    add = parser.add_argument_group("templates and parsers").add_argument
    help = "the template's variables, unless a request sets them"
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help=help)
    add("--reasoning-parser", choices=REASONING_PARSERS, help="take reasoning out of the content")
    add("--tool-call-parser", choices=FORMATS, help="how the model writes tool calls")
    help = "let the model decide whether to call a tool"
    add("--enable-auto-tool-choice", action="store_true", help=help)
    help = "name each token in logprobs as token_id:N"
    add("--return-tokens-as-token-ids", action="store_true", help=help)
