"""Each command as a sequence of stages."""
