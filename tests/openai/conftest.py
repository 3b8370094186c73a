"""Starts the binary that PARTITA_BINARY names, on a tiny model with a letter to each token."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from openai import OpenAI

HERE = Path(__file__).parent
KEY = "test-key"


def serve(folder, style):
    shutil.copytree(HERE.parent / "fixtures/tiny/granitemoe", folder, dirs_exist_ok=True)
    shutil.copy(HERE / "checkpoint/tokenizer.json", folder)
    shutil.copy(HERE / f"checkpoint/{style}.jinja", folder / "chat_template.jinja")
    command = [os.environ["PARTITA_BINARY"], "serve", "--model", folder, "--listen", "127.0.0.1:0"]
    command += ["--api-key", KEY, "--device", "cpu", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("model"), "qwen")


@pytest.fixture(scope="session", params=["qwen", "granite", "harmony"])
def any_style(request, tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("model"), request.param)
