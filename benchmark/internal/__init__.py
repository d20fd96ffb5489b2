"""Modules that the entry points in benchmark/ share. Importing this package makes an uninstalled checkout usable."""

import sys
from pathlib import Path

BENCHMARK_DIR = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(BENCHMARK_DIR.parent))
