"""Reading answers from replies, and the metrics over them."""
