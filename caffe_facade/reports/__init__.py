"""What the reporting commands show: net summaries, training curves and class scores."""
