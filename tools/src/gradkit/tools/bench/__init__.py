"""`gradkit bench`: gradkit beside its peers, checked first and then timed in turn."""
