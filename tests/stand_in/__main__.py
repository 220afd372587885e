"""python -m stand_in h100|t4|mac (SCRIPT | -m MODULE) [ARGUMENT ...]"""

import runpy
import sys

import stand_in

stand_in.install(getattr(stand_in, sys.argv[1].upper()))
is_module = sys.argv[2] == "-m"
sys.argv = sys.argv[3 if is_module else 2 :]
with stand_in.recording() as record:
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        print(record.summary(), file=sys.stderr)
