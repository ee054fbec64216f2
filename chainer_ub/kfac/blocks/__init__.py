"""One block class for each kind of layer."""
