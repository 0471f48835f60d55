"""Reading, upgrading and writing Caffe's files."""
