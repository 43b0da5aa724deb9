"""Studies of goals and their costs in a lab's table, by group, condition and period."""
