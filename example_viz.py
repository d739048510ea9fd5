"""An example of the visualiser's Python API. It writes HTML pages to OUTPUT_DIR/examples/."""

import sys

from codetok import CodetokError, load_config, load_tokenizer, visualise

# Model-written samples.
EXAMPLES = {
    "function": (
        "def fibonacci(n: int) -> int:\n"
        '    """The n-th Fibonacci number."""\n'
        "    a, b = 0, 1\n"
        "    for _ in range(n):\n"
        "        a, b = b, a + b\n"
        "    return a\n"
    ),
    "fill-in-the-middle": (
        "<|fim_prefix|>def add(x, y):\n    <|fim_suffix|>\n<|fim_middle|>return x + y<|endoftext|>"
    ),
    "whitespace": "for i in range(3):\r\n    print(i)  \r\n\r\n\tprint('tab')\n",
    "unicode": 'größe = {"鹦鹉": "🦜", "π": 3.14159}\n',
}


def main() -> None:
    output_directory = load_config().output.directory
    tokenizer = load_tokenizer(output_directory)
    for name, text in EXAMPLES.items():
        view = visualise(text, tokenizer)
        path = output_directory / "examples" / f"{name}.html"
        view.save(path, title=name, high_contrast=name == "whitespace")
        print(f"{len(view.tokenizations[0].ids):3} tokens  {path}")


if __name__ == "__main__":
    try:
        main()
    except CodetokError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
