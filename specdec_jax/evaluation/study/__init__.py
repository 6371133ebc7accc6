"""`specdec eval`: the paper's table of quality and speed, and its plots."""
