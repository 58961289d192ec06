"""The running moments in small blocks of a scan, in each of which only a few classes matter."""
