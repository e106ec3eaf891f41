"""`rolleval view`: a read-only server for all of a store's runs and rows."""
