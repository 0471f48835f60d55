"""The work of the commands that convert, average, upgrade, classify and extract."""
