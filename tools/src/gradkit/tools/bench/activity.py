"""Where workloads log what they are about to do. It is kept free of rich, which `gpu_check.py` may lack."""

import logging

# Stages are INFO. Rounds, which can be very short, are DEBUG.
ACTIVITY = logging.getLogger(__name__)
ACTIVITY.setLevel(logging.DEBUG)
ACTIVITY.propagate = False
