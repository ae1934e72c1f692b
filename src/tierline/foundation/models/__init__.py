"""Model clients: the `Model` class, the provider catalogue, the wire protocols and the embedded model."""
