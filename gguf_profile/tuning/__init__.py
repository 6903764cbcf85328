"""`tune`, in the client: the search, its budget and its trials."""
