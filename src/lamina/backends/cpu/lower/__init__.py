"""From a schedule of kernels to the instructions of a plan."""
