"""What the stages start as child processes, with the wheelhouse's packages on the path."""
