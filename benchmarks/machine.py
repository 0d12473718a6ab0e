"""The versions and hardware that results belong to."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

ASK_JAX = """
import json, jax
device = jax.devices()[0]
print(json.dumps({"jax": jax.__version__, "platform": device.platform, "device": device.device_kind}))
"""


def describe_machine() -> dict[str, Any]:
    """JAX is asked in a child process, so that this one holds no accelerator while the sides run."""
    return json.loads(subprocess.check_output([sys.executable, "-c", ASK_JAX])) | {
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
