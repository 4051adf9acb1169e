"""Each module times some features, with the same code on either library. See `harness`."""
