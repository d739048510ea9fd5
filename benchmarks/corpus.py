"""Build the benchmark corpus from the distinct Python files of the wheels in packages.txt.

    python -m benchmarks.corpus

Writes into benchmarks/data/: corpus.jsonl (640 MB of code), corpus.txt (the same documents with
<|endoftext|> between them), sample.jsonl (140 MB of them) and heldout.jsonl (other packages).
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
SEPARATOR = "<|endoftext|>"
SAMPLE_BYTES = 140_000_000
WHEEL_PYTHON_VERSION = "3.11"  # Every pinned release has a wheel for it; none is installed.


def fetch_wheel(requirement: str, wheel_directory: Path) -> Path:
    name, version = requirement.split("==")
    prefix = f"{name.replace('-', '_')}-{version}-"
    for _ in range(2):
        for wheel in wheel_directory.glob("*.whl"):
            if wheel.name.lower().startswith(prefix):
                return wheel
        pip_arguments = [
            "download",
            "-q",
            "--no-deps",
            "--only-binary",
            ":all:",
            "-d",
            str(wheel_directory),
        ]
        pip_arguments += ["--python-version", WHEEL_PYTHON_VERSION]
        subprocess.run([sys.executable, "-m", "pip", *pip_arguments, requirement], check=True)
    raise SystemExit(f"No wheel for {requirement}")


def iter_python_files(wheel: Path) -> Iterator[tuple[bytes, str]]:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            content = archive.read(name) if name.endswith(".py") else b""
            # Trainers differ in how they treat special tokens, so files with one are skipped.
            if content and not re.search(rb"<\|\w+\|>", content):
                text = content.decode(errors="replace")
                if text.encode() == content:
                    yield hashlib.sha256(content).digest(), text


def write_jsonl(path: Path, rows: list[dict[str, str]], max_bytes: int) -> list[dict[str, str]]:
    written_rows, total_bytes = [], 0
    for row in rows:
        if total_bytes < max_bytes:
            written_rows.append(row)
            total_bytes += len(row["text"].encode())
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in written_rows)
    package_count = len({row["package"] for row in written_rows})
    print(
        f"{path.name}: {len(written_rows):,} files of {package_count} packages, "
        f"{total_bytes / 1e6:.1f} MB"
    )
    return written_rows


def create_tenfold_corpus(corpus: Path, temp_directory: Path) -> Path:
    """Return a directory of ten symlinks to `corpus`: ten times the text, no new words."""
    directory = temp_directory / "links"
    directory.mkdir()
    for index in range(10):
        (directory / f"{index}.jsonl").symlink_to(corpus.resolve())
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=640)
    parser.add_argument("--wheels", type=Path, default=DATA_DIRECTORY / "wheels")
    arguments = parser.parse_args()
    DATA_DIRECTORY.mkdir(exist_ok=True)
    lines = Path(__file__).with_name("packages.txt").read_text().splitlines()
    packages = [line.split() for line in lines if not line.startswith("#")]
    with ThreadPoolExecutor(4) as pool:
        wheels = list(pool.map(lambda package: fetch_wheel(package[1], arguments.wheels), packages))
    # Keyed by content hash, so there are no duplicates within or across the splits.
    files: dict[bytes, tuple[str, dict[str, str]]] = {}
    for (split, requirement), wheel in zip(packages, wheels, strict=True):
        for digest, text in iter_python_files(wheel):
            files.setdefault(digest, (split, {"package": requirement.split("==")[0], "text": text}))
    shuffled = [files[digest] for digest in sorted(files)]
    training = [row for split, row in shuffled if split == "train"]
    corpus = write_jsonl(DATA_DIRECTORY / "corpus.jsonl", training, arguments.megabytes * 10**6)
    (DATA_DIRECTORY / "corpus.txt").write_bytes(
        SEPARATOR.join(row["text"] for row in corpus).encode()
    )
    write_jsonl(DATA_DIRECTORY / "sample.jsonl", corpus, SAMPLE_BYTES)
    write_jsonl(
        DATA_DIRECTORY / "heldout.jsonl",
        [row for split, row in shuffled if split == "heldout"],
        10**9,
    )


if __name__ == "__main__":
    main()
