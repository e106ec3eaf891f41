"""The small real model of the demo and the tests. `python -m testkit.model` downloads it."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    snapshot_download(
        SMALL_MODEL, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"], ignore_patterns=["*/*"]
    )
