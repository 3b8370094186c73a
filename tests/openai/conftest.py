"""Starts the binary that PARTITA_BINARY names, on a tiny model with a letter to each token."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from anthropic import Anthropic
from openai import OpenAI

HERE = Path(__file__).parent
KEY = "test-key"

# What a code model has, in place of tokens that its tests do not need.
CODER_TOKENS = {
    "<|start|>": "<|fim_prefix|>",
    "<|message|>": "<|fim_suffix|>",
    "<|end|>": "<|fim_middle|>",
    "<|constrain|>": "<|file_sep|>",
    "W": "<0xF0>",
    "X": "<0x9F>",
    "Y": "<0x98>",
    "Z": "<0x80>",
}


def checkpoint(folder, style):
    shutil.copytree(HERE.parent / "fixtures/tiny/granitemoe", folder, dirs_exist_ok=True)
    shutil.copy(HERE / "checkpoint/tokenizer.json", folder)
    shutil.copy(HERE / f"checkpoint/{style}.jinja", folder / "chat_template.jinja")
    return folder


@contextmanager
def serve(folder, *flags):
    command = [os.environ["PARTITA_BINARY"], "serve", "--model", folder, "--listen", "127.0.0.1:0"]
    command += ["--api-key", KEY, "--device", "cpu", "--threads", "1", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def as_anthropic(client):
    """A client of the same server, which checks every reply against Anthropic's types."""
    url = client.base_url.join("/")
    return Anthropic(base_url=str(url), api_key=KEY, max_retries=0, timeout=120, _strict_response_validation=True)


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    with serve(checkpoint(tmp_path_factory.mktemp("model"), "qwen")) as client:
        yield client


@pytest.fixture(scope="session", params=["qwen", "granite", "harmony"])
def any_style(request, tmp_path_factory):
    with serve(checkpoint(tmp_path_factory.mktemp("model"), request.param)) as client:
        yield client


@pytest.fixture(scope="session")
def claude(client):
    return as_anthropic(client)


@pytest.fixture(scope="session")
def any_claude(any_style):
    return as_anthropic(any_style)


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    """Has tokens for filling in and for an emoji's bytes, and recommends greedy sampling."""
    folder = checkpoint(tmp_path_factory.mktemp("model"), "qwen")
    text = (folder / "tokenizer.json").read_text()
    for old, new in CODER_TOKENS.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    tokenizer = json.loads(text)
    tokenizer["model"]["byte_fallback"] = True
    tokenizer["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    with serve(folder, "--served-name", "team/coder") as client:
        yield client
