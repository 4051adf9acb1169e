import sys

from pipeflow.cli import main

sys.exit(main())
