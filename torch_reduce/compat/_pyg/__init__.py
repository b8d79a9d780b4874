"""The patch that sends PyG's reductions and gathers to our operators."""
