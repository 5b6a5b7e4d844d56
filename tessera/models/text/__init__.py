"""Users' text files, read into token sequences."""
