"""The values and the groupings that cases and sweeps run on."""
