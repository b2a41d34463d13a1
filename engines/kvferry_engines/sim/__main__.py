import sys

import uvloop

from kvferry_engines.sim.config import parse_args
from kvferry_engines.sim.server import serve_forever

if __name__ == "__main__":
    try:
        uvloop.run(serve_forever(parse_args(sys.argv[1:])))
    except OSError as error:
        sys.exit(f"The simulated engine cannot start: {error}")
