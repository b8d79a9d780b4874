"""What is timed, beside which peers, and the target for each case."""
