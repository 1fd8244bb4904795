"""A package, so that pytest does not name these modules `kernels.*` and hide the library of that name."""
