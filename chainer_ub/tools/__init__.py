"""What the command line runs. Private, but for the names that ``chainer_ub`` exports."""
