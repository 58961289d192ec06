"""The write path: from any source of members to a result folder."""
