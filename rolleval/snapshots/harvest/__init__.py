"""From a window of dates to a file of papers."""
