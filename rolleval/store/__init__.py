"""The store: Parquet schemas, the manifest, and all I/O through fsspec."""
