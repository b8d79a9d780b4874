"""The parts of a VoxelAccumulator: its grid, its table of sums, and their stored format."""
