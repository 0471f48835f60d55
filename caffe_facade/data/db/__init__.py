"""LMDB and LevelDB databases of records."""
