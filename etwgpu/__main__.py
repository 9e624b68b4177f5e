import sys

from etwgpu.cli import main

sys.exit(main())
