"""What torch's tracers, compilers and vmap need to know of the operators."""
