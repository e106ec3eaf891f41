"""From a file of papers to a release in the published layout."""
