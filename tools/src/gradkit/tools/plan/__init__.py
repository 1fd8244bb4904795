"""`gradkit plan`: the memory and traffic of each set-up, worked out from shapes alone, and which ones fit."""
