"""Writing, verifying and decoding checkpoint directories."""
