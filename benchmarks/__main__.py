"""`python -m benchmarks [NAME...]` runs each bench_NAME.py, and exits 1 if a target is missed."""

import importlib
import sys
from pathlib import Path

from benchmarks import harness

known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"No benchmark {', '.join(unknown)}. Choose from: {', '.join(known)}.")
harness.SCRATCH.mkdir(parents=True, exist_ok=True)
for name in sys.argv[1:] or known:
    module = importlib.import_module(f"benchmarks.bench_{name}")
    print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
    module.main()
sys.exit(f"\nMissed: {'; '.join(harness.missed)}" if harness.missed else 0)
