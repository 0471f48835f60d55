"""The work of the commands that convert, check, classify and report."""
