"""One function a command: folders in, folders out."""
