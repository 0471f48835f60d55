"""What the reporting commands show: net summaries and training curves."""
