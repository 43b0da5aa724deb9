"""Goal information transitions and subgoals."""
