"""Importing this module enables `AutoModelForCausalLM.from_pretrained` to load Tessera checkpoints.

`python -m tessera.transformers MODULE [ARGUMENT ...]` runs a program that does not import it, such as `lm_eval`.
"""

import runpy
import sys

from tessera.serving.hub_files import patch_checkpoint_download
from tessera.serving.quantizer import TesseraConfig

__all__ = ["TesseraConfig"]

patch_checkpoint_download()

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("Usage: python -m tessera.transformers MODULE [ARGUMENT ...]")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
