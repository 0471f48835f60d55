"""What the exporters and `fold` share: reading a deploy net, and comparing a result with it."""
