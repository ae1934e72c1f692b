import sys

from tests.simulation.sweep import main

sys.exit(main())
