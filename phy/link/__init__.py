"""A round on the air: its sums and broadcasts, their two sides, and their figures."""
