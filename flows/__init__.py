"""What the commands do: validated options, cached stages, the pipelines that chain them, and their orchestration."""

import os

# The hub client reads this once, when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
