"""The four stages. Each module has a `run(stage)`."""
