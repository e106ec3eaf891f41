"""What is worked out from pinned rows and finished runs, with no model: audits and comparisons."""
