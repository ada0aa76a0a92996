"""Op and tensor records, and the fingerprints that stand in for tensors."""
