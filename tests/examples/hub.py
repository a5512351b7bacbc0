"""The pretrained models that the examples load by name."""

from pathlib import Path

import pytest


def download(name):
    """The folder of a model in Hugging Face's cache. Skips the test if it cannot be had."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
