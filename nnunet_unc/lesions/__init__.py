"""Connected components, their overlaps, and the label map that they make up."""
