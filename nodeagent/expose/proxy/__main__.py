"""`python -I -S __main__.py FOLDER [--fork]`."""

import sys

if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 4)[0])
    from nodeagent.expose.proxy.start import start

    start(sys.argv[1], fork="--fork" in sys.argv[2:])
