"""Options and starting policies from task structure, and a learner that tests them."""
