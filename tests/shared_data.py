"""Real public samples, which tests use when they lie beside the checkout or where KDHPC_SAMPLES points."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("KDHPC_SAMPLES", Path(__file__).parents[2] / "shared" / "data"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample data is absent; set KDHPC_SAMPLES")
