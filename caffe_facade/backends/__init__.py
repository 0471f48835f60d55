"""The ops protocol and its two implementations. Nothing here knows of protobuf or layers."""
