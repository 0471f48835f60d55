def pytest_ignore_collect(config):
    """No test here uses a GPU, and a GPU host's wheelhouse does without safetensors."""
    return config.option.markexpr.startswith("gpu") or None
