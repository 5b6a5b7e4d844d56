"""The public Python functions, one for each command."""

from importlib import import_module

import_module("tessera.flows")  # disables the hub client's telemetry before any module here imports that client
