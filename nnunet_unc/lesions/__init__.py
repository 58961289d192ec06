"""Connected components, their overlaps, and lesion and case uncertainty."""
