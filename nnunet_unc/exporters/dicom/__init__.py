"""DICOM SEG: finding the series that a case came from, and writing files that refer to it."""
