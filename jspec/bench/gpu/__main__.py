import sys

from jspec.bench.gpu.command import main

sys.exit(main())
