"""`mezzo check`: every preset and fast route on this machine against its reference, and timed against autocast."""
