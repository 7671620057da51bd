import sys

from amdtune.cli import main

sys.exit(main())
