"""What each suite measures: the job, its contenders, and the fp64 answer that they must give."""
