import sys

from chainer_ub.cli import main

if __name__ == "__main__":
    sys.exit(main())
