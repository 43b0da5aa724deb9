"""Trial-by-trial learners and their fits."""
