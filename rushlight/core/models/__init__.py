"""One transformer, and a small file per family that states what differs."""
