"""Image files of every kind that nnU-Net reads, with their geometry, in the order in which they store their voxels.

nnU-Net's own `write_seg` casts to integers, so it cannot write maps.
"""
