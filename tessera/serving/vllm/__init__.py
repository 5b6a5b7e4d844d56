"""Tessera checkpoints in vLLM: the plugin, and the `vllm` engine that measures evidence through it.

The plugin runs in vLLM's processes. `plugin` registers the quantization method, and `loader` loads a checkpoint:
`tracing` finds the layer of each unit, `layer_replacement` installs a `sharded_linear` there, and `methods` calls it.
`experts` has the method of routed experts.

The engine has two sides. `provider`, `interpreter` and `client` run in Tessera's process and import no vLLM.
`process` and `worker` run in vLLM's.

Every modification of vLLM's internals is in `patches`.
"""


def register() -> None:
    """Register the quantization method. vLLM calls this entry point, named in pyproject.toml, in each process."""
    import tessera.serving.vllm.plugin  # noqa: F401
