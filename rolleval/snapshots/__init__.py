"""Home-built snapshots: harvest new arXiv papers, and cut questions from them."""
