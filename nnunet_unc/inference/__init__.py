"""Sources of ensemble members, the sliding window, and the devices that it runs on."""
