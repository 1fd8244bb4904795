"""A user's own rule or kernel: loading it, checking it against fp64, and entering it beside torch."""
