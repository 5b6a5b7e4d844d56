"""Cached stages. Each is a frozen dataclass whose fields are its inputs."""
