"""Print a preload file that plants the faults named; FOUNDING and SIX_FAULTS stand for those sets."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import planted

SETS = {"FOUNDING": planted.FOUNDING, "SIX_FAULTS": planted.SIX_FAULTS}

if len(sys.argv) < 2:
    sys.exit(planted.__doc__)
try:
    print(planted.source(*(name for word in sys.argv[1:] for name in SETS.get(word, [word]))), end="")
except ValueError as error:
    sys.exit(str(error))
