"""The files that `export` writes for other software: 3D Slicer's, and DICOM SEG."""
