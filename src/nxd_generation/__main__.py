"""`python -m nxd_generation` is the `nxd-generation` command, for launchers such as torchrun."""

import sys

from .cli.main import main

sys.exit(main())
