"""From a hub, a folder or a bucket to normalised rows pinned in the store."""
