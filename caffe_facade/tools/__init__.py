"""The work of commands that need a net."""
