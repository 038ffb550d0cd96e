"""What outlives a process: the catalog in SQL, and adapters' weights as blobs."""
