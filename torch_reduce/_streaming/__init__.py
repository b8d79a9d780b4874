"""The sums that accumulators hold, and how threads and ranks share them."""
