"""Running networks: the ensemble, the sliding window, and the devices."""
