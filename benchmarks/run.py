"""Print the tables of docs/performance.md. Run it on a quiet machine.

python benchmarks/run.py [PART ...]
"""

import sys
from pathlib import Path
from subprocess import run

PARTS = (
    "transforms",
    "precision",
    "sweeps",
    "limits",
    "own_loss",
    "advice",
    "searches",
    "many_searches",
    "verdicts",
    "comparisons",
    "interfaces",
    "scaling",
)

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no benchmark {unknown.pop()!r}. The choices are: {', '.join(PARTS)}.")
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}\n", flush=True)
        run([sys.executable, Path(__file__).with_name(f"{part}.py")], check=True)
