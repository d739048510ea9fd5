"""Tiny transformers models, and a llama.cpp server to run them."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx2

from codetok import load_tokenizer
from tests.support.environment import require_library, require_program


def save_random_model(tokenizer, directory, kind="llama", dtype="float32", shard="1GB", **changes):
    """Save a model with large random weights, norms and biases, so every tensor affects logits."""
    torch, transformers = require_library("torch"), require_library("transformers")
    settings = {
        "vocab_size": load_tokenizer(tokenizer).vocab_size,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.2)
    shutil.copytree(tokenizer, directory)
    model.to(getattr(torch, dtype)).save_pretrained(directory, max_shard_size=shard)
    return directory


def load_hf_model(directory):
    model, report = require_library("transformers").AutoModelForCausalLM.from_pretrained(
        directory, dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def compute_logits(model, ids):
    return model(require_library("torch").tensor([ids])).logits[0]


def generate_greedy(model, ids, count, **generate_options):
    prompt = require_library("torch").tensor([ids])
    options = {"max_new_tokens": count, "do_sample": False, "attention_mask": prompt >= 0}
    return model.generate(prompt, **options, **generate_options)[0, len(ids) :].tolist()


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextmanager
def start_llama_server(gguf, *options):
    """Start llama-server on loopback, and yield a function that posts JSON to a route."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [require_program("llama-server"), "-m", gguf, "--host", "127.0.0.1", "--port", port]
    command += ["--offline", "--no-warmup", "-t", 1, "-np", 1, "-c", 256, "--fit", "off"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", *options]
    log = gguf.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen(map(str, command), stdout=output, stderr=output) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):

        def post_json(route, **body):
            response = client.post(route, json=body)
            assert response.is_success, response.text
            return response.json()

        try:
            for _ in range(2400):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                threading.Event().wait(0.05)
            yield post_json
        finally:
            server.kill()


def build_tiny_llama(vocab_size):
    transformers = require_library("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocab_size, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    transformers.set_seed(0)
    return transformers.LlamaForCausalLM(config)


def parse_printed_settings(output):
    """Return the settings lines after the last "For " header in `output`, unindented."""
    lines = output.splitlines()
    header_index = max(index for index, line in enumerate(lines) if line.startswith("For "))
    return [line.removeprefix("  ") for line in lines[header_index + 1 :]]
