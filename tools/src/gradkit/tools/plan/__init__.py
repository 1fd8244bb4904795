"""`gradkit plan`: the memory and traffic of each path and wire, worked out from shapes alone."""
