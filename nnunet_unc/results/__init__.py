"""The result folder: its typed records, reading and writing it, and the one owner of all output folders."""
