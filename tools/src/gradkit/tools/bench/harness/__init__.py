"""How any workload is checked, timed and reported. Nothing here knows a particular one."""
