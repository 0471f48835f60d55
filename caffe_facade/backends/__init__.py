"""The two implementations of the ops protocol. Nothing here knows of protobuf or of layers."""
