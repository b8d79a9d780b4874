"""The parts of a VoxelAccumulator."""
