"""`codetok verify`."""

from typing import Annotated

from typer import Exit, Option

from codetok.cli import options
from codetok.cli.console import print_json, print_result
from codetok.hub import Hub
lazy from codetok.cli.output.verification import render_verification_summary
lazy from codetok.corpus.discovery.locate import create_source
lazy from codetok.verification.verify import verify


def run_command(
    tokenizer: options.Tokenizer = None,
    against: Annotated[
        str | None, Option(metavar="TOKENIZER", help="Tokenizer or GGUF file to compare with.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="PATH", help="Also compare runtimes on a sample of this corpus. Repeatable."
        ),
    ] = None,
    text_field: Annotated[
        str | None, Option(metavar="NAME", help="Field of --data that contains the text.")
    ] = None,
    max_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="Sample size for each --data. Default: 2MB.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="RUNTIME",
            help="Fail unless this runtime is checked: transformers, tiktoken, llama.cpp, or all.",
        ),
    ] = None,
    strict: options.Strict = False,
    allow: options.Allow = None,
    llama_tokenize: options.LlamaTokenize = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
) -> None:
    """Check that runtimes return the same ids and diagnose a tokenizer, or check shards."""
    result = verify(
        options.resolve_tokenizer_argument(tokenizer, config),
        against=against,
        data=[
            create_source(path, text_field=text_field, max_bytes=max_bytes) for path in data or ()
        ],
        require=require or (),
        strict=strict,
        allow=allow or (),
        llama_tokenize=llama_tokenize,
        hub=Hub(offline, hub_token),
    )
    if json:
        print_json(result)
    else:
        print_result(*render_verification_summary(result))
    if not result.passed:
        raise Exit(1)
