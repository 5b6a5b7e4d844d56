"""Admission, aliases, revocation and garbage collection."""
